"""Unicode's character classes as the patterns that a tokenizer stores. A run keeps the ones it was trained with."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache
from itertools import groupby

from rnnbuild.data.text.tokenizer import LINE_END, UNKNOWN

LAST_SCANNED = 0x1FFFF  # Above this there are only Han characters, tags and private use.
# Scripts that put no spaces between words: Thai and Lao, Myanmar, Khmer, kana and Han.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff"
    "\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
)
NO_SPACE_BETWEEN = re.compile(f"[{UNSPACED}\u3000-\u303f\uff00-\uffef\n]")


def build_token_pattern(kind: str, keeps_line_ends: bool, joins_compounds: bool) -> str:
    """Return the regular expression that matches one token."""
    if kind == "chars":
        return f"{UNKNOWN}|(?s:.)"
    spaces = _build_character_class(_is_space)
    line_end = "|\\n" if keeps_line_ends else ""
    if kind == "spaces":
        return f"[^{spaces}]+{line_end}"
    single_characters = UNSPACED + _build_character_class(_is_punctuation)
    word = f"[^{spaces}{single_characters}]+"
    if joins_compounds:  # As in tagged corpora, `3.5` and `well-known` are single tokens.
        word = f"(?:[0-9]+[.,])*{word}(?:[-'’]{word})*"
    return f"{word}|{UNKNOWN}|[{single_characters}]{line_end}"


def get_invisible_pattern() -> str:
    """Return a pattern for one of Unicode's format characters or variation selectors."""
    return f"[{_build_character_class(_is_invisible)}\U000e0000-\U000e01ef]"


@cache
def build_case_table() -> tuple[str, str]:
    """Return all capitals, and the lowercase letter of each. Greek's final sigma maps to the ordinary one."""
    pairs = {c: c.lower()[0] for c in map(chr, range(LAST_SCANNED + 1)) if c.lower() != c} | {"ς": "σ"}
    return "".join(pairs), "".join(pairs.values())


def build_accent_table(texts: Iterable[str]) -> dict[str, str]:
    """Return the pairwise compositions that form each accented letter of `texts`, in either case."""
    seen = {letter for text in texts if not text.isascii() for letter in unicodedata.normalize("NFC", text)}
    accents = {}
    for letter in sorted({*seen, *(variant for original in seen for variant in original.lower() + original.upper())}):
        prefix, *marks = list(unicodedata.normalize("NFD", letter))
        for mark in marks:
            if len(composed := unicodedata.normalize("NFC", prefix + mark)) > 1:
                break
            accents[prefix + mark], prefix = composed, composed
    combining_marks = {pair[1] for pair in accents}  # No pair starts with one, so pairs in a text never overlap.
    return {pair: letter for pair, letter in accents.items() if pair[0] not in combining_marks}


def is_space_delimited(texts: Iterable[str]) -> bool:
    starts = "".join(text[:100] for text in texts)
    return 2 * len(NO_SPACE_BETWEEN.findall(starts)) < len(starts)


def format_next_token(before: str, token: str, kind: str) -> str:
    """Return the text to append to `before` for a generated token, with any separating space."""
    if kind == "wordpiece" and token.startswith("##") and len(token) > 2:
        return token[2:]
    last = before[-1:] or LINE_END
    omits_space = kind == "chars" or LINE_END in (last, token) or last.isspace()
    if kind in ("words", "wordpiece"):
        unspaced = NO_SPACE_BETWEEN.match(last) or NO_SPACE_BETWEEN.match(token)
        omits_space = omits_space or bool(unspaced) or token in ".,;:!?)]'’%-" or last in "(['’-"
    return token if omits_space else f" {token}"


def _is_space(character: str) -> bool:
    return unicodedata.category(character) in ("Zs", "Zl", "Zp", "Cc")


def _is_invisible(character: str) -> bool:
    return unicodedata.category(character) == "Cf" or "\ufe00" <= character <= "\ufe0f" or character == "\u034f"


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character)[0] in "PS"


@cache
def _build_character_class(is_member: Callable[[str], bool]) -> str:
    def escape_code_point(code: int) -> str:
        return f"\\x{code:02x}" if code < 0x100 else chr(code)

    runs = (
        list(codes) for is_inside, codes in groupby(range(LAST_SCANNED + 1), lambda c: is_member(chr(c))) if is_inside
    )
    return "".join(
        escape_code_point(run[0]) + (f"-{escape_code_point(run[-1])}" if len(run) > 1 else "") for run in runs
    )
