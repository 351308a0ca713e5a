"""Extends a dataset's vocabulary with the words that have a pretrained vector."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from rnnbuild.data.columns.frame import TEXT
from rnnbuild.data.dataset import Dataset
from rnnbuild.data.examples import Examples
from rnnbuild.data.text.embeddings import read_vectors
from rnnbuild.data.text.examples import encode_documents, encode_token_lists
from rnnbuild.data.text.tokenizer import Tokenizer
from rnnbuild.data.text.unicode import build_accent_table
from rnnbuild.errors import RnnbuildError
from rnnbuild.spec.task import TargetType
from rnnbuild.utils.arrays import Array


def load_pretrained(dataset: Dataset) -> tuple[Dataset, dict[int, Array]]:
    """Return a copy of `dataset` with the extended vocabulary, and the vector of each token id that has one.

    Up to `data.vocabulary`, it gains the training words below `data.min_count`, and then the file's first words,
    which by convention are the most frequent. Held-out data does not affect the choice.
    """
    spec, tokenizer = dataset.spec, dataset.encoding.tokenizer
    options = spec.model.vectors
    if not (options.vectors and tokenizer and spec.data.vocabulary):
        return dataset, {}
    # Predicted tokens would gain outputs that are never trained, and word pieces already cover any word.
    is_extensible = spec.task.target_type is not TargetType.TOKEN and tokenizer.uses_pattern
    capacity = spec.data.vocabulary - len(tokenizer.vocabulary) if is_extensible else 0
    counts = _count_words(dataset.splits["train"], tokenizer) if capacity else Counter[str]()
    training_words = set(tokenizer.vocabulary)
    vectors = read_vectors(Path(options.vectors), tokenizer, training_words | counts.keys(), capacity)
    width = len(next(iter(vectors.values())))
    if options.size not in (None, width):
        raise RnnbuildError(
            f"`model.embedding.size` is {options.size}, but {options.vectors} has vectors of {width} values."
        )

    candidates = (word for word in vectors if word not in training_words)
    new_words = sorted(candidates, key=lambda word: -counts[word])[:capacity]
    if new_words:
        accents = build_accent_table([*tokenizer.accents.values(), *new_words])
        tokenizer = replace(tokenizer, vocabulary=tokenizer.vocabulary + new_words, accents=accents)
        splits = {name: _encode_texts(examples, tokenizer) for name, examples in dataset.splits.items()}
        dataset = replace(dataset, encoding=replace(dataset.encoding, tokenizer=tokenizer), splits=splits)
    vectors_by_id = {index: vectors[word] for index, word in enumerate(tokenizer.vocabulary) if word in vectors}
    message = f"{len(vectors_by_id):,} of {len(tokenizer.vocabulary):,} tokens have a pretrained vector."
    if new_words:
        message += f" {len(new_words):,} of them were added from the file; `data.vocabulary` limits the total."
    return replace(dataset, warnings=[*dataset.warnings, message]), vectors_by_id


def _count_words(examples: Examples, tokenizer: Tokenizer) -> Counter[str]:
    counts = Counter[str]()
    for text in examples.texts or ():
        if isinstance(text, str):
            counts.update(tokenizer.tokenize(text))
        else:
            counts.update(tokenizer.fold_case(tokenizer.normalize(token)) for token in text)
    return counts


def _encode_texts(examples: Examples, tokenizer: Tokenizer) -> Examples:
    """Return `examples` with the ids of `tokenizer`. With `data.spelling`, those of unknown words change too."""
    texts: list[Any] = examples.texts or []
    if tokenizer.kind == "tagged":
        return replace(examples, inputs=encode_token_lists(texts, tokenizer).inputs)
    return replace(examples, inputs=encode_documents(pl.DataFrame({TEXT: texts}), tokenizer, None).inputs)
