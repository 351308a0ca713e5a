"""Pretrained word vectors, from a GloVe or word2vec text file."""

import io
import re
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from rnnbuild.data.readers.csv_table import NUMBER
from rnnbuild.data.readers.file_io import open_decompressed
from rnnbuild.data.text.tokenizer import Tokenizer
from rnnbuild.errors import RnnbuildError
from rnnbuild.utils.arrays import Array


def read_vectors(path: Path, tokenizer: Tokenizer, words: Collection[str], extra_count: int) -> dict[str, Array]:
    """Return the vectors of `words`, and of the first `extra_count` other tokens, in the order of the file.

    The file is streamed, since it may be gigabytes.
    """
    try:
        with open_decompressed(path) as file, io.TextIOWrapper(file, "utf-8-sig") as lines:
            vectors = _parse_vectors(lines, path, tokenizer, words, extra_count)
    except UnicodeDecodeError:
        raise RnnbuildError(f"{path} must be a text file in the UTF-8 encoding, not a binary one.") from None
    if not any(len(vector) for word, vector in vectors.items() if word in words):
        raise RnnbuildError(f"{path} has a vector for none of the training words.")
    return vectors


def _parse_vectors(
    lines: Iterable[str], path: Path, tokenizer: Tokenizer, words: Collection[str], extra_count: int
) -> dict[str, Array]:
    vectors, width = dict[str, Array](), 0
    for line_number, line in enumerate(lines, 1):
        spelling, _, rest = line.strip(" \t\n").replace("\t", " ").partition(" ")
        if not spelling or (line_number == 1 and spelling.isdigit() and rest.isdigit()):
            continue  # word2vec starts with the number of words and their width.
        width = width or len(rest.split())
        word = tokenizer.fold_case(tokenizer.normalize(spelling))
        is_extra = word not in words and word not in vectors
        # An entry that the tokenizer would split, such as `new_york`, could never be looked up.
        if is_extra and not (extra_count and tokenizer.split(word) == [word]):
            continue
        if word in vectors and spelling != word:
            continue  # A word's own spelling is preferred to one that only folds to it.
        values = rest.split()
        if len(values) > width and not re.fullmatch(NUMBER, values[0]):
            continue  # Some of GloVe's words contain spaces.
        try:
            vectors[word] = np.asarray_chkfinite(values, np.float32).reshape(width)
        except ValueError:
            if word in words:
                raise RnnbuildError(f"{path}:{line_number}: expected a word and {width} numbers.") from None
        else:
            extra_count -= is_extra
    return vectors
