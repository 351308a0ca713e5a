"""Reads new files for a trained model."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from rnnbuild.data import readers
from rnnbuild.data.columns.frame import TEXT_NAME, get_user_columns
from rnnbuild.data.columns.matching import find_columns
from rnnbuild.data.encoding import Encoding
from rnnbuild.data.examples import Examples
from rnnbuild.data.prediction.in_memory import encode_texts
from rnnbuild.data.prediction.plain_lines import has_named_columns, has_plain_lines
from rnnbuild.data.prediction.tables import encode_tables
from rnnbuild.data.readers.file_io import read_text
from rnnbuild.data.spec_queries import get_target_names
from rnnbuild.errors import RnnbuildError
from rnnbuild.spec import Spec
from rnnbuild.spec.data import to_list
from rnnbuild.spec.files import TABLE_SUFFIXES, expand_patterns, format_path, get_suffix
from rnnbuild.spec.spec import SUFFIX_FORMATS

# The formats that only a file's content distinguishes from one text per line.
INFERRED_FORMATS = {"labelled": "a label and then a text on each line", "conll": "one token per line"}


def load_prediction_files(
    patterns: Sequence[str | os.PathLike[str]],
    spec: Spec,
    encoding: Encoding,
    with_targets: bool,
    explicit_format: str | None = None,
) -> tuple[Examples, list[str]]:
    """Return the files' examples, read as the training data was, and warnings about what was dropped or filled in.

    `explicit_format` decides whether the lines of a text file are plain texts (`text`) or in the training format.
    """
    paths = expand_patterns(str(Path(pattern).absolute()) for pattern in patterns)
    suffix = get_suffix(paths[0])
    if spec.format == "folders" and not paths[0].is_dir() and not with_targets:
        if not spec.reads_text:
            spec = spec.override(data={"format": "table"})
        elif explicit_format != "text":
            return _read_text_files(paths, spec, encoding), []
    may_be_table = spec.format == "labelled" and not explicit_format and suffix in TABLE_SUFFIXES
    if may_be_table and has_named_columns(paths[0], spec):
        spec = spec.override(data={"format": "table", "text": TEXT_NAME})
    if spec.reads_text and not with_targets and _are_plain_lines(paths, spec, encoding, explicit_format):
        return _read_plain_lines(paths, spec, encoding), []

    warnings = []
    if spec.format in INFERRED_FORMATS and not (with_targets or explicit_format or suffix in SUFFIX_FORMATS):
        warnings.append(f"{paths[0]} is read as {INFERRED_FORMATS[spec.format]}.")
    tables = readers.read_all(paths, spec.format, spec.data)
    if spec.data.group and not any(_may_have_groups(get_user_columns(table), spec) for table in tables):
        spec = spec.override(data={"group": None})
    return encode_tables(tables, str(paths[0]), spec, encoding, warnings, with_targets=with_targets), warnings


def _may_have_groups(columns: list[str], spec: Spec) -> bool:
    """Return whether a table has a column with no other role. If it has none, it is one series."""
    names = (*to_list(spec.data.features), *to_list(spec.data.time), *to_list(spec.data.text), *get_target_names(spec))
    return bool(set(columns) - {column for name in names for column in find_columns(columns, name)})


def _are_plain_lines(paths: list[Path], spec: Spec, encoding: Encoding, explicit_format: str | None) -> bool:
    """Return whether the files have one text per line. Raise RnnbuildError if only some do."""
    if explicit_format:
        return explicit_format == "text"
    is_plain = [has_plain_lines(path, spec, encoding) for path in paths]
    if len(set(is_plain)) > 1:
        raise RnnbuildError(
            f"{paths[is_plain.index(True)]} has a text on each line, but {paths[is_plain.index(False)]} looks like the "
            f"training data. Predict them separately, or set `data.format` to text or {spec.format}."
        )
    return is_plain[0]


def _read_text_files(paths: list[Path], spec: Spec, encoding: Encoding) -> Examples:
    """Return an example for each file."""
    texts = [read_text(path, spec.data.encoding).strip() for path in paths]
    origins = {"file": np.array([*map(format_path, paths)], object), "rows": np.ones((len(paths), 2), np.int64)}
    return replace(encode_texts(texts, spec, encoding), origins=origins)


def _read_plain_lines(paths: list[Path], spec: Spec, encoding: Encoding) -> Examples:
    """Return an example for each line that is not blank."""
    lines = [
        (format_path(path), line_number, line)
        for path in paths
        for line_number, line in enumerate(read_text(path, spec.data.encoding).split("\n"), 1)
        if line.strip()
    ]
    if not lines:
        raise RnnbuildError(f"{paths[0]} contains no data.")
    files, line_numbers, texts = zip(*lines, strict=True)
    origins = {"file": np.array(files, object)} if len(paths) > 1 else {}
    origins["rows"] = np.stack([line_numbers, line_numbers], axis=1)
    return replace(encode_texts(texts, spec, encoding), origins=origins)
