"""A small clean file for each reader, with accents and Chinese in names and labels."""

import json
from dataclasses import asdict
from typing import NamedTuple

import numpy as np

from rnnbuild.data.examples import Ragged
from rnnbuild.spec import load_spec
from rnnbuild.spec.data import get_name_key
from rnnbuild.training.setup import prepare_training
from tests.support.synthetic_data import write_file

LABELS = ["très bien", "差"]
TEXTS = [(f"café number {n} 好 is {'good' if n % 2 == 0 else 'bad'}", LABELS[n % 2]) for n in range(12)]
ROWS = [(n / 4 + 0.25, n * 7 % 5 - 1.5, LABELS[n // 6 % 2]) for n in range(24)]
LOG = [f"2024-03-{n + 1:02} 08:30:00,{'Zoë' if n < 12 else '李'},{x},{y},{c}" for n, (x, y, c) in enumerate(ROWS)]
LOG_OPTIONS = {"time": "Zeit", "group": "qui", "target": "标签", "window": 3}


class Sample(NamedTuple):
    files: dict[str, list[str]]  # The lines of each file.
    data: dict
    head: str = "classify"


def format_conllu_row(number, word):
    return f"{number}\t{word}\t_\t{'N' if len(word) > 3 else '短'}" + "\t_" * 6


SAMPLES = {
    "texts": Sample({"d.csv": ["résumé,标签", *map(",".join, TEXTS)]}, {"text": "résumé", "target": "标签"}),
    "tabs": Sample({"d.tsv": ["text\ty", *map("\t".join, TEXTS)]}, {"text": "text", "target": "y"}),
    "json": Sample(
        {"d.jsonl": [json.dumps({"text": text, "y": y}, ensure_ascii=False) for text, y in TEXTS]},
        {"text": "text", "target": "y"},
    ),
    "log": Sample({"d.csv": ["Zeit,qui,température,y,标签", *LOG]}, LOG_OPTIONS),
    "forecast": Sample({"d.csv": ["Zeit,qui,température,y,标签", *LOG]}, {"group": "qui", "window": 3}, "forecast"),
    "labelled": Sample({"d.txt": [f"{label}\t{text}" for text, label in TEXTS]}, {}),
    "running": Sample({"d.txt": [text for text, _ in TEXTS]}, {"window": 5}, "language"),
    "conll": Sample({"d.conll": ["Zoë B-人", "李 I-人", "est O", "", "là O", ""] * 3}, {}, "tag"),
    "conllu": Sample(
        {"d.conllu": ["# text = x", *(format_conllu_row(*item) for item in enumerate(TEXTS[0][0].split(), 1)), ""] * 3},
        {},
        "tag",
    ),
    "ts": Sample({"d.ts": ["@classLabel true", "@data", *(f"{x},{y}:{y},1:{c}" for x, y, c in ROWS)]}, {}),
    "folders of texts": Sample({f"d/{label}/{n}.txt": [text, "fin"] for n, (text, label) in enumerate(TEXTS[:4])}, {}),
    "folders of tables": Sample(
        {f"d/{c}/{n}.csv": ["é,y", f"{x},{y}", f"{y},1.5"] for n, (x, y, c) in enumerate(ROWS[4:8])}, {}
    ),
    "vectors": Sample({"d.txt": [f"{c}\t{text}" for text, c in TEXTS], "v.txt": ["café 0.5 -1", "好 2 1e-3"]}, {}),
}


def save_sample_files(sample, directory="clean", save=lambda lines: "\n".join(lines) + "\n", **data):
    """Write the sample's files, and return their spec."""
    for name, lines in sample.files.items():
        write_file(f"{directory}/{name}", save(lines))
    train = f"{directory}/{next(iter(sample.files)).split('/')[0]}"
    vectors = {"embedding": {"vectors": f"{directory}/v.txt"}} if "v.txt" in sample.files else {}
    return {"data": {"train": train, "validation": 0} | sample.data | data, "model": {"head": sample.head} | vectors}


def read_as_trained(spec):
    setup = prepare_training(load_spec(spec))
    examples, encoding = setup.dataset.splits["train"], asdict(setup.dataset.encoding)
    inputs, targets = (
        [np.ravel(item).tolist() for item in values] if isinstance(values, Ragged) else values.tolist()
        for values in (examples.inputs, examples.targets)
    )
    for dialect_field in ("separator", "decimal", "date_order"):
        del encoding["conventions"][dialect_field]
    for column in (*encoding["features"], *encoding["targets"]):
        column["name"] = get_name_key(column["name"])
    assert all(np.isfinite(item).all() for item in inputs)
    return inputs, targets, encoding, {row: vector.tolist() for row, vector in setup.vectors.items()}
