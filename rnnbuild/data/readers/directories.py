"""A directory for each class, with one text or table file for each example."""

from pathlib import Path

import polars as pl

from rnnbuild.data.columns.frame import CASE, FILE, LABEL_NAME, LINE, TEXT_NAME, get_user_columns
from rnnbuild.data.readers.csv_batches import read_table_files
from rnnbuild.data.readers.file_io import read_text
from rnnbuild.data.readers.table import select_columns
from rnnbuild.errors import RnnbuildError
from rnnbuild.spec.data import Data
from rnnbuild.spec.files import TABLE_SUFFIXES, format_path, get_suffix, list_class_files

SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("dev", "valid", "validation", "val"),
    "test": ("test", "testing"),
}


def read_class_directories(directory: Path, data: Data) -> pl.DataFrame:
    files = list_class_files(directory)
    if not files:
        raise RnnbuildError(f"{directory} must contain a directory for each class, with a file for each example.")
    labels = [format_path(path.relative_to(directory).parts[0]) for path in files]
    if (splits := find_split_directories(directory)) and not set(data.labels or ()) & set(labels):
        options = ", ".join(f"`data.{split}` to {path}" for split, path in splits.items())
        raise RnnbuildError(f"The directories in {directory} are splits of a dataset, and not classes. Set {options}.")
    is_table = [bool(data.columns) or get_suffix(path) in TABLE_SUFFIXES for path in files]
    if len(set(is_table)) > 1:
        raise RnnbuildError(
            f"{directory} mixes tables and texts: {files[0]} and {files[is_table.index(not is_table[0])]}."
        )
    if not is_table[0]:
        texts = [read_text(path, data.encoding).strip() for path in files]
        frame = pl.DataFrame(
            {FILE: map(format_path, files), LINE: 1, CASE: range(len(files)), TEXT_NAME: texts, LABEL_NAME: labels}
        )
        return frame.cast({FILE: pl.Categorical, LINE: pl.Int64})

    tables = list(read_table_files(files, data))
    names = get_user_columns(tables[0])
    aligned = [
        select_columns(
            table, {name: name for name in (*names, *(added for added in table.columns if added.startswith(" ")))}
        )
        for table in tables
    ]
    frame = pl.concat(aligned, how="diagonal")
    cases = frame[FILE].rle_id()
    return frame.with_columns(cases.alias(CASE), pl.Series(LABEL_NAME, labels).gather(cases))


def find_split_directories(directory: Path) -> dict[str, Path]:
    """Return the directory of each split, if `directory` is laid out as `train/`, `test/` and so on."""
    directories = {path.name.lower(): path for path in sorted(directory.iterdir()) if path.is_dir()}
    splits = {split: directories[name] for split, names in SPLIT_NAMES.items() for name in names if name in directories}
    has_classes = "train" in splits and any(path.is_dir() for path in splits["train"].iterdir())
    return splits if "train" in splits and (len(splits) > 1 or (has_classes and len(directories) == 1)) else {}
