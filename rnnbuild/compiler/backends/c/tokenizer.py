"""Renders a tokenizer as the tables that `include/tokenizer_tables.h` describes.

The character classes are measured by running the tokenizer's own pattern, so the two cannot diverge.
"""

import re
import sys
from enum import IntEnum
from functools import cache, cached_property
from itertools import accumulate, pairwise

import numpy as np

from rnnbuild.compiler.backends.c.interface import Interface
from rnnbuild.compiler.backends.c.literals import Table, format_struct, to_smallest_unsigned
from rnnbuild.data.text.tokenizer import SHAPE_COUNT, Tokenizer
from rnnbuild.utils.arrays import Array

LAST_CLASSIFIED_CODE_POINT = 0x40000  # All later code points have its class.
# These mirror include/characters.h.
UPPERCASE_FLAG = 4
CLASS_BITS = 3
CHARACTER_TABLE_NAMES = ("class_ranges", "invisible_ranges", "compositions", "case_pairs")
ENTRY_TABLE_NAMES = ("entry_bytes", "entry_offsets", "sorted_entries")
VARIABLE_TYPE_TABLE_NAMES = ("entry_offsets", "sorted_entries", "compositions", "case_pairs")


class CharacterClass(IntEnum):
    """Each of the first three equals the number of tokens in two such characters."""

    IGNORED = 0
    WORD = 1
    SYMBOL = 2
    SPACE = 3


class TokenizerCode:
    """The tables and entry points that convert text to ids. There are none if the export does not read UTF-8."""

    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        self._tokenizer = interface.program.input.tokenizer if interface.reads_utf8 else None

    @cached_property
    def tables(self) -> list[Table]:
        if self._tokenizer is None:
            return []
        return [*_build_entry_tables(self._tokenizer), *_build_character_tables(self._tokenizer)]

    @property
    def macros(self) -> list[str]:
        """The definitions that must precede the kernels."""
        if (tokenizer := self._tokenizer) is None:
            return []
        return [
            f"#define HAS_AFFIXES {int(bool(tokenizer.suffixes))}",
            f"#define KEEPS_COMPOUNDS {int(tokenizer.kind == 'tagged')}",
            *(table.type_macro for table in self.tables if table.name in VARIABLE_TYPE_TABLE_NAMES),
        ]

    def render_definitions(self) -> str:
        """Return the tables, the constant `tokenizer`, and the entry points `tokenize` and `token`."""
        if (tokenizer := self._tokenizer) is None:
            return ""
        sizes = {table.name: table.values.size for table in self.tables}
        character_fields: dict[str, object] = {}
        for name in CHARACTER_TABLE_NAMES:
            character_fields |= {name: name if name in sizes else "NULL", f"{name}_count": sizes.get(name, 0)}
        tokenizer_fields: dict[str, object] = {
            **character_fields,
            **{name: name for name in ENTRY_TABLE_NAMES},
            "vocabulary_size": len(tokenizer.vocabulary),
            "suffix_count": len(tokenizer.suffixes),
            "prefix_count": len(tokenizer.prefixes),
            "max_tokens": 0 if tokenizer.kind == "tagged" else tokenizer.max_length or 0,
            "empty_text_id": tokenizer.empty_text_ids[0] if self._interface.min_steps else 0,
        }
        constants = [
            *map(str, self.tables),
            format_struct("tokenizer_t", "tokenizer", tokenizer_fields),
        ]
        return self._interface.render_template("tokenize.c", constants="\n\n".join(constants))


def get_id_range(tokenizer: Tokenizer) -> range:
    """Return the valid token ids. Padding is not among them."""
    if not tokenizer.suffixes:
        return range(1, len(tokenizer.vocabulary))
    word_count = len(tokenizer.vocabulary) + len(tokenizer.suffixes) * len(tokenizer.prefixes)
    return range(SHAPE_COUNT, word_count * SHAPE_COUNT)


def _build_entry_tables(tokenizer: Tokenizer) -> list[Table]:
    entry_lists = [tokenizer.vocabulary, tokenizer.suffixes, tokenizer.prefixes]
    entries = [entry.encode() for entry_list in entry_lists for entry in entry_list]
    sorted_entries = []
    for start, stop in pairwise(accumulate(map(len, entry_lists), initial=0)):
        sorted_entries += sorted(range(start, stop), key=entries.__getitem__)
    return [
        Table("entry_bytes", np.frombuffer(b"".join(entries), np.uint8)),
        Table("entry_offsets", to_smallest_unsigned([*accumulate(map(len, entries), initial=0)])),
        Table("sorted_entries", to_smallest_unsigned(sorted_entries)),
    ]


def _build_character_tables(tokenizer: Tokenizer) -> list[Table]:
    tables = [Table("class_ranges", _build_class_ranges(tokenizer))]
    if tokenizer.lowercase:  # A letter that is in no entry makes its word unknown in either case.
        used_letters = set("".join([*tokenizer.vocabulary, *tokenizer.suffixes, *tokenizer.prefixes]))
        letter_pairs = zip(tokenizer.capitals, tokenizer.small_letters, strict=True)
        case_pairs = sorted((ord(upper), ord(lower)) for upper, lower in letter_pairs if lower in used_letters)
        tables.append(Table("case_pairs", to_smallest_unsigned(case_pairs)))
    if tokenizer.invisible:
        tables.append(Table("invisible_ranges", _find_matching_ranges(tokenizer.invisible)))
    if tokenizer.accents:
        compositions = sorted([*map(ord, pair + composed)] for pair, composed in tokenizer.accents.items())
        tables.append(Table("compositions", to_smallest_unsigned(compositions)))
    return tables


def _build_class_ranges(tokenizer: Tokenizer) -> Array:
    """Return the first code point of each range of one class, with the class in the low bits."""
    classes = _classify_code_points(tokenizer.pattern).copy()
    if tokenizer.kind == "tagged":
        ignored = np.flatnonzero(classes == CharacterClass.IGNORED)
        classes[[code for code in ignored if chr(code).isspace()]] = CharacterClass.SPACE
    if tokenizer.suffixes and (tokenizer.kind == "tagged" or not tokenizer.lowercase):
        classes[[ord(letter) for letter in tokenizer.capitals if not letter.islower()]] |= UPPERCASE_FLAG
    starts = np.flatnonzero(np.diff(classes, prepend=-1))
    return (starts << CLASS_BITS | classes[starts]).astype(np.uint32)


@cache
def _classify_code_points(pattern: str) -> Array:
    """Return the `CharacterClass` of each code point, other than `SPACE`."""
    find_tokens = re.compile(pattern).findall
    return np.array([len(find_tokens(chr(code) * 2)) for code in range(LAST_CLASSIFIED_CODE_POINT + 1)])


@cache
def _find_matching_ranges(pattern: str) -> Array:
    """Return the start and the exclusive end of each range of code points that `pattern` matches, flattened."""
    all_characters = "".join(map(chr, range(sys.maxunicode + 1)))
    return np.array([match.span() for match in re.finditer(f"{pattern}+", all_characters)], np.uint32).ravel()
