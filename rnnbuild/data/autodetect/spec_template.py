"""Generates a spec from the data, for `rnnbuild init`."""

import os
import re
from pathlib import Path
from typing import Any

from rnnbuild.data.autodetect.columns import infer_table_options
from rnnbuild.data.autodetect.formats import detect_format, select_corpus_tokens
from rnnbuild.data.autodetect.spec_builder import SpecBuilder
from rnnbuild.data.dataset import load_dataset
from rnnbuild.data.readers.directories import SPLIT_NAMES, find_split_directories
from rnnbuild.errors import RnnbuildError
from rnnbuild.spec import load_spec
from rnnbuild.spec.data import Data
from rnnbuild.spec.files import expand_patterns
from rnnbuild.spec.heads import HEAD_OPTIONS
from rnnbuild.spec.task import OutputAxis

SIBLINGS = {split: SPLIT_NAMES[split] for split in ("validation", "test")}


def generate_spec(
    pattern: str, directory: Path, head: str | None, horizon: int | None, explicit_data: dict[str, Any]
) -> str:
    """Return the text of a spec that will be saved in `directory`. `explicit_data` has the user's `data` options."""
    pattern = os.path.abspath(pattern)  # noqa: PTH100
    splits = {"train": pattern} | _find_sibling_splits(Path(pattern))
    if Path(pattern).is_dir():
        splits |= {split: str(path) for split, path in find_split_directories(Path(pattern)).items()}
    first_path = expand_patterns([splits["train"]])[0]
    builder = SpecBuilder(head or ("forecast" if horizon else None), splits | explicit_data)
    options = Data.parse_arguments(builder.data)
    file_format = options.format or detect_format(first_path, options, builder.task)
    builder.data["format"] = file_format
    if file_format in ("table", "ts", "labelled"):
        infer_table_options(builder, first_path, options, file_format)
    builder.head = builder.head or next(
        name for name, head_options in HEAD_OPTIONS.items() if file_format in head_options.formats
    )
    if file_format == "text":
        builder.suggest_option(
            "tokens", select_corpus_tokens(first_path, options), "or chars, words, spaces, wordpiece"
        )

    model = _suggest_model(builder, horizon)
    _validate_with_data(builder, model)
    for split in ("train", *SIBLINGS):
        if split in builder.data and Path(builder.data[split]).is_relative_to(directory):
            builder.data[split] = Path(builder.data[split]).relative_to(directory).as_posix()
    return builder.render_yaml(model)


def _suggest_model(builder: SpecBuilder, horizon: int | None) -> dict[str, Any]:
    task = builder.task
    assert task is not None
    model: dict[str, Any] = {"cell": "lstm" if task.predicts_each_step else "gru"}
    predicts_future = task.output_axis is OutputAxis.HORIZON
    if not (predicts_future or task.carries_state or builder.data.get("window")):
        model["bidirectional"] = True
    if predicts_future:
        builder.comments["head"] = "horizon is the number of steps to predict"
        return model | {"head": {"type": builder.head, "horizon": horizon or 1}}
    return model | {"head": builder.head}


def _validate_with_data(builder: SpecBuilder, model: dict[str, Any]) -> None:
    """Load the data. A test file that causes an error is omitted, since one from a competition has no targets."""
    try:
        load_dataset(load_spec({"data": builder.data, "model": model}))
    except RnnbuildError as error:
        if not (test_path := builder.data.pop("test", None)):
            raise
        _validate_with_data(builder, model)
        reason = str(error).replace(test_path, Path(test_path).name)
        builder.comments["train"] = " ".join(f"no test split, as {reason}".split())


def _find_sibling_splits(path: Path) -> dict[str, str]:
    """Return the files of the other splits, by name: for example `test.csv` for `train.csv`."""
    paths = {}
    name = path.name.lower().removesuffix(".gz")
    if re.search("train", name) and path.parent.is_dir():
        siblings = {other.name.lower().removesuffix(".gz"): other for other in sorted(path.parent.iterdir())}
        for split, words in SIBLINGS.items():
            names = (re.sub("train(ing)?", word, name) for word in words)
            if other := next((siblings[name] for name in names if name in siblings), None):
                paths[split] = str(other)
    return paths
