"""Rare labels: sparse multi-label targets, and the selection of an epoch under class weights."""

import numpy as np
import polars as pl
import pytest

import rnnbuild
from rnnbuild.data.encoding import Encoding
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.spec.train import Train
from rnnbuild.training.weighting import compute_weighted_metrics
from tests.support import synthetic_data


def assert_calibrated_fit(data, flags):
    run = rnnbuild.fit({"data": data}, quiet=True)
    assert run.metrics["scores"]["test"]["metrics"]["macro_f1"] >= 0.9
    probabilities = [[*prediction["probabilities"].values()] for prediction in run.predict(data["train"])]
    assert np.sum(probabilities) == pytest.approx(flags.sum(), rel=0.1)


def test_sparse_text_labels_fit_by_default():
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abdefgiklmnoprstu"), 6)) for _ in range(300)]
    flags = rng.random((3000, 30)) < 0.3 / np.arange(1, 31)
    word_indices = (rng.permutation([*rng.integers(30, 300, 8), *np.flatnonzero(row)]) for row in flags)
    table = pl.DataFrame(flags.astype(int))
    table.with_columns(text=pl.Series(" ".join(words[i] for i in row) for row in word_indices)).write_csv("data.csv")
    assert_calibrated_fit(
        {"train": "data.csv", "test": {"rows": [2301, 3000]}, "text": "text", "target": table.columns}, flags
    )


def test_sparse_series_labels_fit_by_default():
    rng = np.random.default_rng(0)
    flags, patterns = rng.random((1500, 12)) < 0.04, rng.normal(0, 1.5, (12, 3, 6))
    sequences = rng.normal(0, 0.3, (1500, 30, 6))
    for example, label in np.argwhere(flags):
        start = rng.integers(27)
        sequences[example, start : start + 3] += patterns[label]
    targets = {f"label_{index}": np.repeat(column.astype(int), 30) for index, column in enumerate(flags.T)}
    pl.DataFrame(sequences.reshape(-1, 6)).with_columns(recording=np.arange(45_000) // 30, **targets).write_csv("d.csv")
    data = {"train": "d.csv", "test": {"rows": [33_001, 45_000]}, "group": "recording", "target": list(targets)}
    assert_calibrated_fit(data, flags)


@pytest.mark.parametrize("task", ["classify", "multi_label", "tag"])
@pytest.mark.parametrize("weights", ["balanced", {"rare": 12}])
def test_the_epoch_is_selected_by_the_weighted_objective(task, weights):
    """`alarm` is `rare` in a third of its rows. Unweighted accuracy prefers any epoch that misses them all."""
    rows = ([("alarm", "rare")] + [("alarm", "common")] * 2 + [("calm", "common")] * 9) * 5
    if task == "multi_label":
        content = "text,rare,common\n" + "".join(f"{text},{'1,0' if tag == 'rare' else '0,1'}\n" for text, tag in rows)
        name, data = "csv", {"text": "text", "target": ["rare", "common"]}
    elif task == "tag":
        name, data, content = "conll", {}, "".join(f"{text} {tag}\n\n" for text, tag in rows)
    else:
        name, data, content = "txt", {}, "".join(f"{tag} {text}\n" for text, tag in rows)
    data |= {split: synthetic_data.write_file(f"{split}.{name}", content) for split in ("train", "validation")}
    model = {"units": 8, "head": "tag" if task == "tag" else "classify"}
    run = rnnbuild.fit({"data": data, "model": model, "train": {"class_weight": weights}}, quiet=True)
    assert run.evaluate()["by_class"]["rare"]["recall"] == 1
    scores = [record["validation"] for record in run.metrics["history"]]
    assert next(iter(scores[0])) == "weighted_accuracy"
    assert scores[run.metrics["best_epoch"] - 1]["weighted_accuracy"] == max(s["weighted_accuracy"] for s in scores)


@pytest.mark.parametrize(("weights", "accuracy"), [("balanced", (2 / 3 + 1 + 0) / 3), ({"b": 6}, (2 + 6) / 10)])
def test_weighted_accuracy_counts_an_unseen_label_as_an_error(weights, accuracy):
    encoding, targets = Encoding(labels=["a", "b"]), np.array([0, 0, 0, 1, 2])
    probabilities = np.array([[0.9, 0.1], [0.9, 0.1], [0.2, 0.8], [0.2, 0.8], [0.9, 0.1]])
    sequences = Ragged.from_lengths(targets, np.array([2, 3]))
    examples, train = Examples(sequences, targets, ["a", "b", "unseen"]), Train(class_weight=weights)
    assert compute_weighted_metrics(train, encoding, probabilities, examples)[0] == pytest.approx(accuracy)
    tags = Ragged.from_lengths(probabilities.argmax(axis=1), sequences.lengths)
    tagged = Examples(sequences, sequences, examples.labels)
    assert compute_weighted_metrics(train, encoding, tags, tagged) == (pytest.approx(accuracy), None)


def test_weighted_multi_label_metrics_average_columns():
    targets = np.array([[1, 0], [0, 0], [0, 1], [0, 1]], np.float32)
    probabilities = np.array([[0.8, 0.2], [0.8, 0.2], [0.2, 0.2], [0.2, 0.8]])
    examples = Examples(Ragged.from_id_lists([[1]] * 4), targets)
    encoding = Encoding(labels=["a", "b"], yes_or_no=True)
    accuracy = ((3 + 2) / 6 + 3 / 4) / 2
    expected = accuracy, -accuracy * np.log(0.8) - (1 - accuracy) * np.log(0.2)
    scores = compute_weighted_metrics(Train(class_weight={"a": 3}), encoding, probabilities, examples)
    assert scores == pytest.approx(expected)


def test_tune_compares_trials_by_the_weighted_objective():
    data = {
        split: synthetic_data.write_file(f"{split}.txt", "rare x\n" + "common x\n" * 9)
        for split in ("train", "validation")
    }
    train = {"class_weight": "balanced", "epochs": 2}
    result = rnnbuild.tune({"data": data, "train": train, "tune": {"model.units": [4, 8]}}, "search", trials=1)
    # Every example has the same prediction, so unweighted accuracy is 0.1 or 0.9.
    assert (result["metric"], result["trials"][0]["score"]) == ("weighted_accuracy", pytest.approx(0.5))
