"""CoNLL and CoNLL-U: one token per line, and a blank line after each sentence."""

import re
from collections import Counter
from pathlib import Path

import polars as pl

from rnnbuild.data.columns.frame import CASE, LINE
from rnnbuild.data.readers.file_io import read_numbered_lines
from rnnbuild.errors import RnnbuildError
from rnnbuild.spec.data import Data

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
CONLLU_ROW = re.compile(r"\d+([-.]\d+)?(\t[^\t]*){9}")
COMMENT = re.compile(r"# \w+ = ")
COLUMNS_COMMENT = re.compile(r"# *global\.columns *= *(\S.*)")  # The first line of CoNLL-U Plus.
DOCUMENT_MARKER = "-DOCSTART-"


def read_conll(path: Path, data: Data) -> pl.DataFrame:
    lines = [(line_number, line.strip(" \t")) for line_number, line in read_numbered_lines(path, data.encoding)]
    token_lines = [line for _, line in lines if line and not line.startswith(("#", DOCUMENT_MARKER))]
    if not token_lines:
        return pl.DataFrame()
    header = COLUMNS_COMMENT.match(next(line for _, line in lines if line))
    declared = header[1].lower().split() if header else CONLLU_COLUMNS if CONLLU_ROW.fullmatch(token_lines[0]) else ()
    is_conllu, id_index = bool(declared), declared.index("id") if "id" in declared else None
    separator = re.compile(r" *\t[ \t]*" if is_conllu or all("\t" in line for line in token_lines) else r"[ \t]+")
    width = Counter(len(separator.split(line)) for line in token_lines[:1000]).most_common(1)[0][0]

    rows, sentence = [], 0
    for line_number, line in lines:
        fields = separator.split(line)
        if not line or fields[0].startswith(DOCUMENT_MARKER):
            sentence += 1
        elif line.startswith("#") and (is_conllu or len(fields) != width or COMMENT.match(line)):
            continue  # A comment. In plain columns `#` can also be a token, which has all its columns.
        elif len(fields) != width:
            raise RnnbuildError(f"{path}:{line_number}: this line has {len(fields)} columns, but others have {width}.")
        # CoNLL-U's ranges and empty nodes are not tokens.
        elif id_index is None or id_index >= width or fields[id_index].isdigit():
            rows.append((line_number, sentence, *fields))

    names = data.columns or declared or [f"column_{n + 1}" for n in range(width)]
    if len(names) == width + 1 and data.targets:
        names = [name for name in names if name not in data.targets]  # A file without tags.
    if not len(names) == len(set(names)) == width:
        source = "`data.columns`" if data.columns else "`global.columns`"
        raise RnnbuildError(f"{path} has {width} columns, but {source} names {len(set(names))}.")
    return pl.DataFrame(rows, {LINE: pl.Int64, CASE: pl.Int64} | dict.fromkeys(names, pl.String), orient="row")
