"""Splits, windows and what is learnt from the training split. A value is often its row number, so it can be traced."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnbuild import RnnbuildError
from rnnbuild.data.dataset import load_dataset
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.data.prediction.files import load_prediction_files
from rnnbuild.data.validation import validate_dataset
from rnnbuild.spec import load_spec
from tests.support.predictions import write_table
from tests.support.synthetic_data import write_file

LATE_ROW_TIMES = [*(n for n in range(1000) if n % 200 != 100), *range(100, 1000, 200)]
TIMES_SORTED_BY_LABEL = sorted(range(400), key=lambda n: n // 20 % 2)


def load_with_options(head="classify", **data):
    return load_dataset(load_spec({"data": {"train": "d.csv"} | data, "model": {"head": head}}))


def get_window_rows(examples):
    return [window[:, 0].astype(int).tolist() for window in examples.inputs]


def get_row_set(examples):
    return set(examples.inputs.flatten()[:, 0].astype(int).tolist())


def test_held_out_values_do_not_reach_the_scaler():
    scalers = []
    for extreme in (5, 1000):
        write_table("d.csv", v=[0, 10, 3, 7, 2, 8] * 5 + [4, 5, extreme, 6], y=list("ab") * 17)
        scalers.append(load_with_options(target="y", window=2, validation=0, test=4).encoding.features)
    assert scalers[0] == scalers[1] and scalers[0][0].mean == 5


def test_no_window_mixes_interleaved_groups():
    write_table("d.csv", v=range(20), who=["ann", "bob"] * 10, y=list("ab") * 10)
    windows = get_window_rows(
        load_with_options(target="y", features="v", group="who", window=4, stride=1, validation=0).splits["train"]
    )
    assert windows == [list(range(first, first + 8, 2)) for first in (*range(0, 14, 2), *range(1, 15, 2))]


def test_windows_are_sorted_by_time_and_span_no_gap_or_file():
    times = [24, 1, 2, 3, 4, 5, 20, 21, 22, 23]
    write_table("d.csv", v=times, t=times, y=list("ab") * 5)
    options = {"target": "y", "features": "v", "window": 3, "stride": 1, "validation": 0}
    assert get_window_rows(load_with_options(time="t", **options).splits["train"]) == [
        [n, n + 1, n + 2] for n in (1, 2, 3, 20, 21, 22)
    ]
    write_table("day2.csv", v=[1, 2, 3], y="aaa")
    write_table("day10.csv", Y="bbb", V=[4, 5, 6])
    assert get_window_rows(load_with_options(train="day*.csv", **options).splits["train"]) == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("run_length", [500, 125, 60, 1])
def test_overlapping_windows_share_no_row_between_splits(run_length):
    write_table("d.csv", v=range(1000), y=["ab"[row // run_length % 2] for row in range(1000)])
    splits = load_with_options(target="y", features="v", window=50, stride=5, validation=0.15, test=0.15).splits
    rows = [get_row_set(examples) for examples in splits.values()]
    assert len(rows) == 3 and sum(map(len, rows)) == len(set.union(*rows))
    assert run_length == 1 or all(set(examples.targets) == {0, 1} for examples in splits.values())


def test_each_group_is_in_one_split():
    write_table("d.csv", v=range(200), who=np.repeat(list("pqrst"), 40), y=np.tile(np.repeat(["a", "b"], 20), 5))
    options = {"target": "y", "features": "v", "group": "who", "window": 5}
    groups = [set(examples.origins["group"]) for examples in load_with_options(test=0.2, **options).splits.values()]
    assert sorted(map(len, groups)) == [1, 1, 3] and set.union(*groups) == set("pqrst")
    assert set(load_with_options(test={"groups": ["q", "t"]}, **options).splits["test"].origins["group"]) == {"q", "t"}
    with pytest.raises(RnnbuildError, match="group 'z', which does not exist"):
        load_with_options(test={"groups": ["z"]}, **options)


def test_a_file_for_each_label_keeps_every_label_in_training():
    for label in "abc":
        write_table(f"{label}.csv", v=np.arange(100) % 7, y=label * 100)
    assert all(
        set(examples.targets) == {0, 1, 2}
        for examples in load_with_options(train="?.csv", target="y", window=10).splits.values()
    )


def test_text_split_is_stratified_and_keeps_duplicates_together():
    texts = [f"Text {n % 150}" if n % 2 else f"text {n % 150}" for n in range(200)]
    write_table("d.csv", text=texts, y=["rare" if n % 150 < 30 else "usual" for n in range(200)])
    splits = load_with_options(text="text", target="y", test=0.2).splits
    texts_by_split = {split: {text.lower() for text in examples.texts} for split, examples in splits.items()}
    assert {split: len(unique_texts) for split, unique_texts in texts_by_split.items()} == {
        "train": 105,
        "validation": 15,
        "test": 30,
    }
    assert len(set.union(*texts_by_split.values())) == 150
    assert sum(int(text.split()[1]) < 30 for text in texts_by_split["test"]) == 6


def test_a_window_takes_its_majority_label_and_dropped_labels_leave_gaps():
    write_table("d.csv", v=range(10), y=["a", "a", "LOC:x", "LOC:y", "0", "a", "a", "a", "LOC:x", "0"])
    dataset = load_with_options(
        target="y", features="v", window=3, stride=1, validation=0, labels={"LOC:*": "place", "0": None}
    )
    training = dataset.splits["train"]
    assert get_window_rows(training) == [[0, 1, 2], [1, 2, 3], [5, 6, 7], [6, 7, 8]]
    assert [training.labels[label] for label in training.targets] == ["a", "place", "a", "a"]
    assert training.origins["rows"].tolist() == [[1, 3], [2, 4], [6, 8], [7, 9]]
    assert dataset.warnings == ["2 rows were dropped by `data.labels`."]


def test_forecast_targets_lie_in_their_split_and_training_ends_before_them():
    write_table("d.csv", v=range(100))
    splits = load_with_options(
        {"type": "forecast", "horizon": 3},
        target="v",
        window=10,
        validation={"rows": [61, 70]},
        test={"rows": [71, 90]},
    ).splits
    targets = {split: set(examples.targets.flatten().ravel()) for split, examples in splits.items()}
    assert targets == {"train": set(range(10, 60)), "validation": set(range(60, 70)), "test": set(range(70, 90))}
    assert get_window_rows(splits["validation"])[0] == list(range(50, 60))


@pytest.mark.parametrize("value", ["", "inf", "NaN", "broken"])
def test_missing_value_error_names_line_and_column(value):
    write_table("d.csv", v=[*range(10), value, 11], w=[3, 1, 2] * 4, y=list("ab") * 6)
    with pytest.raises(RnnbuildError, match=f"d.csv:12: column 'v' contains '{value}'"):
        load_with_options(target="y", features=["v", "w"], window=2)


def test_missing_values_are_filled_or_dropped_and_never_targets():
    write_table("d.csv", v=[1, 2, 3, "", 5, 6, *[""] * 7, 14, 15, 16], w=[0, 1] * 8)
    options = {"head": "forecast", "target": "v", "window": 2, "validation": 0}
    filled = load_with_options(missing="previous", **options)
    assert get_window_rows(filled.splits["train"]) == [[1, 2], [3, 3], [3, 5], [14, 15]]
    assert filled.splits["train"].targets.flatten().ravel().tolist() == [3, 5, 6, 16]
    assert filled.warnings[1].startswith("6 rows had a missing value filled") and filled.warnings[2].startswith(
        "2 rows were dropped"
    )
    assert get_window_rows(load_with_options(missing="drop", **options).splits["train"]) == [[1, 2], [14, 15]]


def test_default_features_exclude_time_group_counters_and_target():
    write_table(
        "d.csv",
        No=range(1, 41),
        When=[f"2024-01-01 00:{n:02}" for n in range(40)],
        v=np.arange(40) % 7,
        Wind=["N", "SE"] * 20,
        fixed=[7] * 40,
        y=list("aaaabbbb") * 5,
    )
    dataset = load_with_options(target="Y", window=4, validation=0)
    assert (dataset.spec.data.time, dataset.spec.data.features) == ("When", ["v", "Wind", "fixed"])
    assert dataset.encoding.features[1].categories == ["N", "SE"]
    assert dataset.warnings == [
        "The features are 'v', 'Wind', 'fixed', in the order of 'When'.",
        "Column 'Wind' is not numeric, so it is read as a category: 'N', 'SE'.",
        "Column 'fixed' is constant in the training split.",
    ]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"text": "xyz", "y": "aaa"}, {"text": "text"}, "only the label 'a'"),
        ({"text": "xyz", "y": ["pos", "Pos", "pos"]}, {"text": "text"}, "d.csv:3: .*only in letter case"),
        ({"text": "xyz", "y": ["a", "", "b"]}, {"text": "text"}, "d.csv:3: the label is empty"),
        ({"text": "xyz", "y": "aba"}, {"text": "txet"}, "no column 'txet'. Did you mean 'text'"),
        ({"text": range(99), "y": np.arange(99) / 7}, {"text": "text"}, "head: regress"),
        ({"review": [f"a {n}" for n in range(99)], "y": list("abc") * 33}, {"window": 2}, "`data.text`"),
        ({"v": [5, 3, 4], "y": "aba"}, {}, "`data.window` or `data.group`"),
        ({"v": [5, 3, 4], "y": "aba"}, {"window": 9}, "needs 9 consecutive rows"),
        ({"v": [5, 3, 4], "y": "aba"}, {"window": 1, "test": {"rows": [2, 7]}}, "only 3"),
    ],
)
def test_untrainable_data_is_rejected(columns, options, message):
    write_table("d.csv", **columns)
    with pytest.raises(RnnbuildError, match=message):
        load_with_options(target="y", **options)


def test_validation_reports_labels_duplicates_and_tokens():
    write_table("d.csv", text=["a b c d", *(f"w{n}" for n in range(20))], y=["rare", *"ab" * 10])
    write_table("t.csv", text=["W1", "new words"], y=["a", "novel"])
    warnings = "\n".join(
        validate_dataset(load_with_options(text="text", target="y", test="t.csv", validation=0, max_length=3))
    )
    for expected in (
        "rare, with under 10 training examples: 'rare'",
        "unseen in training, and cannot be predicted: 'novel'",
        "1 examples of the test split are duplicates",
        "1 texts of the train split are truncated",
        "67% of the test split's tokens are unknown",
    ):
        assert expected in warnings


def test_vocabulary_respects_size_and_min_count():
    write_table("d.csv", text=["b a a", "c b a d"], y="xy")
    options = {"text": "text", "target": "y", "validation": 0}
    assert load_with_options(**options).encoding.tokenizer.vocabulary == ["", "<unk>", "a", "b", "c", "d"]
    assert load_with_options(vocabulary=5, **options).encoding.tokenizer.vocabulary[2:] == ["a", "b", "c"]
    assert load_with_options(min_count=3, **options).splits["train"].inputs.flatten().tolist() == [1, 2, 2, 1, 1, 2, 1]


def test_iob1_tags_are_read_as_the_same_spans():
    write_file("d.conll", "a I-X\nb I-X\nc B-X\nd O\ne I-X\n\nf I-X\n")
    training = load_with_options("tag", train="d.conll", validation=0).splits["train"]
    assert [training.labels[tag] for tag in training.targets.flatten()] == ["B-X", "I-X", "B-X", "O", "B-X", "B-X"]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=60), st.integers(1, 9), st.booleans())
def test_an_epoch_has_each_example_once(lengths, size, is_contiguous):
    examples = Examples(
        Ragged.from_sequences([np.ones(length) for length in lengths], np.int32), is_contiguous=is_contiguous
    )
    for batches in (examples.shuffle_batches(size, np.random.default_rng(0)), examples.sort_into_batches(4 * size)):
        assert sorted(index for indices in batches for index in indices if index >= 0) == list(range(len(lengths)))
        assert sum(examples.get_batch(indices).lengths.sum() for indices in batches) == sum(lengths)
        if is_contiguous:
            assert set(np.diff(batches, axis=0)[np.array(batches)[1:] >= 0]) <= {1}


def test_files_of_a_group_are_sorted_by_time():
    for month, first in (("jan", 0), ("feb", 40), ("apr", 80)):
        write_table(f"{month}.csv", v=range(first, first + 40), time=range(first, first + 40), site="s" * 40)
    splits = load_with_options("forecast", train="???.csv", target="v", group="site", window=4).splits
    assert max(get_row_set(splits["train"])) < min(splits["validation"].targets.flatten().ravel()) == 108


def test_clock_restart_separates_recordings():
    write_table(
        "d.csv",
        v=range(90),
        time=np.tile(np.arange(30), 3) + np.repeat([0, 0.1, 0.2], 30),
        y=np.repeat(list("abc"), 30),
    )
    windows = get_window_rows(load_with_options(target="y", features="v", window=20, validation=0).splits["train"])
    assert windows == [list(range(first, first + 20)) for first in (0, 10, 30, 40, 60, 70)]
    with pytest.raises(RnnbuildError, match=r"d.csv:32: the time starts again.*`data.group`"):
        load_with_options("forecast", target="v", features="v")


@pytest.mark.parametrize(
    ("times", "order"),
    [
        ([*range(500), *range(495, 1000)], range(1005)),  # The clock is set back.
        ([*range(50), 52, 50, 51, *range(53, 99)], [*range(50), 51, 52, 50, *range(53, 99)]),  # A row arrives early.
        ([*range(50, 99), *range(50)], [*range(49, 99), *range(49)]),  # Two ranges are swapped.
        (LATE_ROW_TIMES, np.argsort(LATE_ROW_TIMES)),
        (TIMES_SORTED_BY_LABEL, np.argsort(TIMES_SORTED_BY_LABEL)),
        ([n // 5 for n in range(99, -1, -1)], range(99, -1, -1)),  # The newest is first, with five to a second.
    ],
)
def test_unordered_rows_are_sorted_by_time(times, order):
    write_table("d.csv", v=range(len(times)), time=times, y=["ab"[n % 2] for n in range(len(times))])
    training = load_with_options(target="y", features="v", window=1, validation=0).splits["train"]
    assert training.inputs.flatten().ravel().tolist() == list(order)


def test_single_clock_restart_starts_a_new_sequence():
    who = np.repeat([*range(30), 3], 20)
    write_table("d.csv", v=range(620), time=np.tile(np.arange(20), 31), who=who, y=list("ab") * 310)
    windows = get_window_rows(
        load_with_options(target="y", features="v", group="who", window=20, validation=0).splits["train"]
    )
    assert sorted(windows) == np.arange(620).reshape(31, 20).tolist()
    write_table("d.csv", v=range(205), time=[*range(100), *range(95, 200)])
    training = load_with_options("forecast", target="v", window=4, validation=0).splits["train"]
    assert sorted(set(range(205)) - set(training.targets.flatten().ravel())) == [*range(4), *range(100, 104)]


@pytest.mark.parametrize("value", ["{}%", "{} °C", "{}kg"])
def test_numbers_with_units_are_not_categories(value):
    write_table("d.csv", v=[value.format(n) for n in range(40)], net=["3G", "4G"] * 20, y=list("ab") * 20)
    assert load_with_options(target="y", features="net", window=2).encoding.features[0].categories == ["3G", "4G"]
    with pytest.raises(RnnbuildError, match=r"d\.csv:2: column 'v' .* not a plain number"):
        load_with_options(target="y", window=2)


@pytest.mark.parametrize(
    ("columns", "time"),
    [
        ({"timestamp_ms": [1_700_000_000_000 + 20 * n for n in range(48)]}, "timestamp_ms"),
        ({"Time (s)": np.arange(48) / 4}, "Time (s)"),
        ({"time_ms": np.arange(48) * 7 % 11}, None),
        ({"slot": ["9am", "1pm", "6pm"] * 16, "seat": [f"{n // 6}{'ABCDEF'[n % 6]}" for n in range(48)]}, None),
        ({"day": np.datetime64("2024-01-20") + np.arange(48), "hour": np.arange(48) * 5 % 24}, "day"),
        ({"quarter": ["2024Q1"] * 48, "day": np.datetime64("2024-01-20") + np.arange(48)}, "day"),
        ({"day": [f"2024-01-{20 + n // 24}" for n in range(48)], "Hour": np.arange(48) % 24}, ["day", "Hour"]),
    ],
)
def test_time_column_is_inferred(columns, time):
    write_table("d.csv", **columns, v=np.arange(48) % 7, y=list("ab") * 24)
    assert load_with_options(target="y", window=2).spec.data.time == time


@given(st.lists(st.integers(0, 2), min_size=6, max_size=30), st.integers(1, 6))
def test_majority_label_matches_bincount(labels, window):
    labels = [0, 1, 2, *labels]
    write_table("d.csv", v=np.arange(len(labels)) % 7, y=labels)
    training = load_with_options(target="y", features="v", window=window, stride=1, validation=0).splits["train"]
    counts = [np.bincount(labels[first : first + window]) for first in range(len(labels) - window + 1)]
    assert training.targets.tolist() == [label_counts.argmax() for label_counts in counts]


def test_unused_rules_rows_and_labels_are_reported():
    write_table("d.csv", v=np.arange(25) % 4, who="p" * 10 + "q" * 10 + "r" * 5, y="a" * 10 + "b" * 10 + "z" * 5)
    assert load_with_options(
        target="y", features="v", group="who", window=8, validation=0, labels={"aa": None}
    ).warnings == [
        "`data.labels` has 'aa', which matches no training row. Did you mean 'a'?",
        "5 rows of 'r' are in sequences shorter than a window, and are unused.",
        "No training window has the label 'z'.",
    ]
    write_table("d.csv", v=[3, 1, 4, 1, 5, 9], y=[1, 2, 3, "", 5, 6])
    notes = load_with_options(
        "regress", target="y", features="v", window=2, stride=2, validation=0, missing="drop"
    ).warnings
    assert notes == ["1 examples were dropped for a missing target."]


def test_rows_are_numbered_as_in_the_files_and_held_out_files_are_not_trained_on():
    for name, first in (("a", 1), ("b", 11), ("c", 21)):
        write_table(f"{name}.csv", v=range(first, first + 10), y="abababab" + "xx")
    options = {"train": "?.csv", "target": "y", "features": "v", "window": 1, "labels": {"x": None}}
    splits = load_with_options(validation={"rows": [11, 12]}, test="c.csv", **options).splits
    assert get_row_set(splits["validation"]) == {11, 12} and max(get_row_set(splits["train"])) == 18


def test_a_tagger_predicts_on_columns_or_on_plain_sentences():
    write_file("d.conll", "# sent_id = 1\nJo x x NAME\nsat x x O\n")
    dataset = load_with_options("tag", train="d.conll", validation=0)
    assert dataset.encoding.labels == ["NAME", "O"]
    for content in ("Al lives in Paris\n", "Al\nlives\nin\nParis\n", "Al x x O\nlives x x O\nin x x O\nParis x x O"):
        examples, _ = load_prediction_files(
            [write_file("new.txt", content)], dataset.spec, dataset.encoding, with_targets=False
        )
        assert examples.texts == [["Al", "lives", "in", "Paris"]]


def test_labels_are_normalized_and_singleton_labels_are_reported():
    write_table("d.csv", text=["w", "x", "y", "", "Total"], y=["caf\u00e9", "cafe\u0301", "tea", "tea", "4"])
    dataset = load_with_options(text="text", target="y", validation=0)
    assert dataset.encoding.labels == ["4", "caf\u00e9", "tea"]
    assert dataset.warnings[0].endswith("d.csv:6.") and dataset.warnings[1] == "1 texts are empty."
