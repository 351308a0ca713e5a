"""Generates text from a language model, one token at a time and at a constant cost for each."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
from pydantic import Field

from rnnbuild.data.text.tokenizer import UNKNOWN_ID
from rnnbuild.data.text.unicode import format_next_token
from rnnbuild.data.text.vocabulary import encode_all
from rnnbuild.inference.engine import Engine
from rnnbuild.utils.arrays import Array
from rnnbuild.utils.options import Count, Options

MIN_PROBABILITY = np.finfo(np.float32).tiny  # Added before a logarithm, to keep it finite.


class SamplingOptions(Options):
    prompt: str = ""
    length: Annotated[int, Field(ge=0)] = 200
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_k: Count | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=0)] | None = None


def generate_text(engine: Engine, options: SamplingOptions) -> Iterator[str]:
    """Yield the prompt, and then each generated token with any space that precedes it."""
    tokenizer = engine.head.encoding.tokenizer
    assert tokenizer is not None
    rng = np.random.default_rng(options.seed)
    pending_ids = [0, *encode_all(tokenizer, [options.prompt])[0]]
    text = options.prompt
    yield text
    step_token = engine.create_stepper()
    state = None
    for _ in range(options.length):
        for token_id in pending_ids:
            probabilities, state = step_token(token_id, state)
        token_id = sample_token(np.log(probabilities + MIN_PROBABILITY), options, rng)
        pending_ids = [token_id]
        text = format_next_token(text, tokenizer.vocabulary[token_id], tokenizer.kind)
        yield text


def sample_token(logits: Array, options: SamplingOptions, rng: np.random.Generator) -> int:
    """Return a random token id. Padding and the unknown token, which have the first ids, are excluded."""
    first_id = UNKNOWN_ID + 1
    logits = logits[first_id:].astype(np.float64)
    if options.temperature == 0:
        return first_id + int(logits.argmax())
    candidates = np.argsort(-logits)[: options.top_k] if options.top_k or options.top_p else np.arange(len(logits))
    cumulative = np.exp((logits[candidates] - logits.max()) / options.temperature).cumsum()
    if options.top_p:
        cumulative = cumulative[: np.searchsorted(cumulative, options.top_p * cumulative[-1]) + 1]
    return first_id + int(candidates[np.searchsorted(cumulative, rng.random() * cumulative[-1], side="right")])
