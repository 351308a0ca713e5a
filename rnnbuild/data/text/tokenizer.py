"""Text to ids, by rules that are stored as data, so that Python and every export agree.

This file needs only the standard library and `conventions`, since it is also copied into the exported `run.py`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from rnnbuild.data.conventions import REJECT_UNKNOWN_KEYS

PADDING, UNKNOWN, LINE_END = ("", "<unk>", "\n")  # A vocabulary starts with these; the last only in a language model.
UNKNOWN_ID, LINE_END_ID = 1, 2

# With spelling, an id also encodes a token's shape and, if the token is unknown, its affixes.
MAX_SUFFIX_LENGTH, MAX_PREFIX_LENGTH = 4, 6
SHAPE_PATTERNS = ("^[{capital}]", ".[{capital}]", "[0-9]", "-")
SHAPE_COUNT = 2 ** len(SHAPE_PATTERNS)
MAX_CACHED_LENGTH = 20
MAX_ACCENTS = 3  # On one letter.


@dataclass
class Tokenizer:
    __pydantic_config__ = REJECT_UNKNOWN_KEYS

    kind: str  # words, chars, spaces, wordpiece; or tagged, for a tagger's tokens.
    pattern: str  # Matches one token, and means the same in Python and in RE2.
    capitals: str
    small_letters: str  # For each of the capitals.
    lowercase: bool
    max_length: int | None = None
    vocabulary: list[str] = field(default_factory=list)
    suffixes: list[str] = field(default_factory=list)  # Both start with "", if they are used.
    prefixes: list[str] = field(default_factory=list)
    accents: dict[str, str] = field(default_factory=dict)  # A letter and a combining mark, to their composed form.
    invisible: str = ""  # A pattern for one format character, such as a soft hyphen. Those are removed first.

    @property
    def uses_pattern(self) -> bool:
        """False for word pieces, which tensorflow-text splits."""
        return self.kind != "wordpiece"

    def normalize(self, text: str) -> str:
        """Return `text` without invisible characters, and with accents composed."""
        if text.isascii():
            return text
        text = self.remove_invisible(text)
        for _ in range(MAX_ACCENTS if self.accents else 0):
            text, match_count = self._accent_regex.subn(lambda pair: self.accents.get(pair[0], pair[0]), text)
            if not match_count:
                break
        return text

    def remove_invisible(self, text: str) -> str:
        return re.sub(self.invisible, "", text) if self.invisible else text

    def split(self, text: str) -> list[str]:
        if self.kind == "chars":
            return self._token_regex.findall(text)
        # The pattern's classes are large and slow to match, and most words repeat.
        tokens, split_uncached, split_cached = list[str](), self._token_regex.findall, self._cached_split
        for chunk in text.split(" "):
            tokens += split_cached(chunk) if len(chunk) < MAX_CACHED_LENGTH else split_uncached(chunk)
        return tokens

    def split_for_tagging(self, text: str) -> list[str]:
        """Return the tokens for a tagger. It was trained on pre-tokenized text, so vocabulary entries stay whole."""
        chunks = self.normalize(text).split()
        token_lists = ([chunk] if self.fold_case(chunk) in self._ids else self.split(chunk) for chunk in chunks)
        return [token for tokens in token_lists for token in tokens]

    def fold_case(self, text: str) -> str:
        return text.translate(self._lowercase_table) if self.lowercase else text

    def tokenize(self, text: str) -> list[str]:
        """Return the normalised tokens of `text`."""
        return self.split(self.fold_case(self.normalize(text)))[: self.max_length]

    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text`, which may be an empty list."""
        return [
            *map(self.get_cached_id, self.split_for_tagging(text) if self.kind == "tagged" else self.tokenize(text))
        ]

    def get_token_id(self, token: str) -> int:
        if self.kind == "tagged" and not token.isascii():
            token = self.remove_invisible(token) or token  # An empty token would be padding.
        word = self.fold_case((self.normalize(token) or token) if self.kind == "tagged" else token)
        word_id = self._ids.get(word)
        if not self.suffixes:
            return UNKNOWN_ID if word_id is None else word_id
        shape = sum(2**bit for bit, pattern in enumerate(self._shape_regexes) if pattern.search(token))
        return (len(self.vocabulary) + self.get_affix_id(word) if word_id is None else word_id) * SHAPE_COUNT + shape

    def get_affix_id(self, word: str) -> int:
        """Return one id for the longest known suffix and prefix of `word`."""
        suffixes, prefixes = self._affix_ids
        suffix = next((suffixes[word[-n:]] for n in range(MAX_SUFFIX_LENGTH, 0, -1) if word[-n:] in suffixes), 0)
        prefix = next((prefixes[word[:n]] for n in range(MAX_PREFIX_LENGTH, 0, -1) if word[:n] in prefixes), 0)
        return suffix * len(prefixes) + prefix

    @property
    def empty_text_ids(self) -> list[int]:
        """The ids of a text with no tokens: one unknown token, since a model requires at least one step."""
        return [UNKNOWN_ID * (SHAPE_COUNT if self.suffixes else 1)]

    @cached_property
    def shape_patterns(self) -> list[str]:
        capitals = "".join(letter for letter in self.capitals if not letter.islower())
        return [pattern.format(capital=capitals) for pattern in SHAPE_PATTERNS]

    @cached_property
    def get_cached_id(self) -> Callable[[str], int]:
        return lru_cache(maxsize=1 << 17)(self.get_token_id)

    @cached_property
    def _cached_split(self) -> Callable[[str], list[str]]:
        return lru_cache(maxsize=1 << 16)(self._token_regex.findall)

    @cached_property
    def _token_regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern)

    @cached_property
    def _accent_regex(self) -> re.Pattern[str]:
        marks = "".join({pair[1] for pair in self.accents})
        return re.compile(f"[^{marks}][{marks}]")

    @cached_property
    def _shape_regexes(self) -> list[re.Pattern[str]]:
        return [re.compile(pattern) for pattern in self.shape_patterns]

    @cached_property
    def _lowercase_table(self) -> dict[int, int]:
        return str.maketrans(self.capitals, self.small_letters)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return _build_index(self.vocabulary)

    @cached_property
    def _affix_ids(self) -> tuple[dict[str, int], dict[str, int]]:
        return _build_index(self.suffixes), _build_index(self.prefixes)


def _build_index(words: list[str]) -> dict[str, int]:
    return {word: index for index, word in enumerate(words)}
