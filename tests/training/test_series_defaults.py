"""The defaults for a series preserve small signals, and do not depend on a column's unit or offset."""

from dataclasses import replace

import keras
import numpy as np
import polars as pl
import pytest
import tensorflow as tf

import rnnbuild
from rnnbuild import RnnbuildError
from rnnbuild.data.encoding import Column, Encoding
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.layers.augmentation import apply_jitter
from rnnbuild.model.heads import create_head
from rnnbuild.spec import load_spec
from rnnbuild.spec.model import ModelOptions
from rnnbuild.training.setup import prepare_training
from tests.support import synthetic_data
from tests.support.assertions import run_in_subprocess

STEPS = np.arange(20)


def make_flows(rng, difference):
    inflow = rng.uniform(20, 100) + np.cumsum(rng.normal(0, 0.3, len(STEPS)))
    return np.stack([inflow, inflow - difference + rng.normal(0, 0.01, len(STEPS))], axis=1)


def make_wave(rng):
    return np.sin(STEPS * np.pi / 5 + rng.uniform(0, 7))[:, None] + rng.normal(0, 0.01, (len(STEPS), 1))


SIGNALS = {
    "column_difference": lambda rng, label: make_flows(rng, 0.1 * label),
    "oscillating_difference": lambda rng, label: make_flows(rng, label * np.sin(STEPS + rng.uniform(0, 7))),
    "difference_beside_a_weak_cue": lambda rng, label: np.column_stack(
        [make_flows(rng, 2 * label), rng.normal(2 * label, 1) + rng.normal(0, 0.1, len(STEPS))]
    ),
    "level": lambda rng, label: make_wave(rng) + 0.05 * label,
    "gain": lambda rng, label: make_wave(rng) * (1 + 0.1 * label),
    "spike": lambda rng, label: (rng.normal(size=256) + 9 * label * (np.arange(256) == rng.integers(256)))[:, None],
    "large_level": lambda rng, label: make_wave(rng) + 3 * label + rng.normal(0, 0.3),
}


def write_recordings(sequences, targets):
    lengths = [len(sequence) for sequence in sequences]
    target_rows = np.concatenate([np.broadcast_to(*pair) for pair in zip(targets, lengths, strict=True)])
    recordings = np.repeat(np.arange(len(lengths)), lengths)
    pl.DataFrame(np.concatenate(sequences)).with_columns(recording=recordings, y=target_rows).write_csv("data.csv")
    return {"train": "data.csv", "test": 0.25, "group": "recording", "target": "y"}


def write_signal(name, scale=1.0, offset=0.0):
    rng, labels = np.random.default_rng(0), np.arange(600) % 2
    return write_recordings([SIGNALS[name](rng, label) * scale + offset for label in labels], labels)


def fit_and_score(data, model=None, **train):
    run = rnnbuild.fit({"data": data, "model": model, "train": train}, quiet=True)
    return run.metrics["scores"]["test"]["metrics"]


@pytest.mark.parametrize("name", [name for name in SIGNALS if name != "large_level"])
def test_default_noise_preserves_a_small_signal(name):
    assert fit_and_score(write_signal(name), epochs=50)["accuracy"] >= 0.97


def test_regression_learns_a_small_difference_between_columns():
    rng = np.random.default_rng(0)
    differences = rng.uniform(0, 0.2, 400)
    data = write_recordings([make_flows(rng, difference) for difference in differences], differences)
    assert fit_and_score(data, {"head": "regress"}, epochs=30)["rmse"] < 0.01


def test_a_tagger_learns_a_small_difference_between_columns():
    rng = np.random.default_rng(0)
    tags = rng.integers(2, size=(200, len(STEPS)))
    data = write_recordings([make_flows(rng, 0.2 * row) for row in tags], tags)
    model = {"head": "tag", "bidirectional": True, "cell": "lstm", "gates": {"rank": 8}}
    assert fit_and_score(data, model, epochs=20)["accuracy"] > 0.99


def test_a_small_difference_that_is_only_noise_is_not_amplified():
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    data = write_recordings([make_flows(rng, 0) + 100 * label for label in labels], labels)
    assert prepare_training(load_spec({"data": data})).input_gain is None


@pytest.mark.parametrize("name", SIGNALS)
def test_classifier_defaults_ignore_units_and_offsets(name):
    original, converted = (
        prepare_training(load_spec({"data": write_signal(name, *conversion)})).spec
        for conversion in ((1, 0), (-1e-4, 0.03))
    )
    assert original.model == converted.model
    assert original.model.jitter == (0.25 if name == "large_level" else 0)


def test_explicit_jitter_overrides_zero_default():
    setup = prepare_training(load_spec({"data": write_signal("column_difference"), "model": {"jitter": 0.25}}))
    assert setup.config.model.jitter == 0.25 and setup.input_gain is None


@pytest.mark.parametrize("column_count", [3, 300])
def test_jitter_has_configured_variance_and_skips_categories(column_count, tmp_path):
    config = prepare_training(
        load_spec({"data": synthetic_data.write_series(tmp_path), "model": {"jitter": 0.2}})
    ).config
    features = [*(Column(str(index)) for index in range(column_count)), Column("kind", categories=["a", "b"])]
    scaling = replace(config.layers[0], features=features)
    steps = np.zeros((2000, 2, column_count + 2), np.float32)
    steps[:, 1] = 2
    changes = apply_jitter(tf.constant(steps), scaling, keras.random.SeedGenerator(0)).numpy() - steps
    shifts, mixings = changes[:, 0, :-2], (changes[:, 1] - changes[:, 0])[:, :-2]
    assert (shifts.std(), mixings.std()) == pytest.approx((0.2, 0.4), rel=0.05)
    assert not changes[:, :, -2:].any()


def test_jitter_on_a_wide_table_needs_little_memory():
    table = pl.DataFrame(np.random.default_rng(0).integers(99, size=(200, 2000)))
    table.with_columns(label=np.arange(200) // 50 % 2).write_csv("wide.csv")
    code = """
        import resource, rnnbuild
        for settings in (["model.jitter=0"], ["model.jitter=0.25"]):
            spec = {"data": {"train": "wide.csv", "target": "label", "window": 8}, "train": {"epochs": 1}}
            rnnbuild.fit(spec, settings=settings, quiet=True)
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    without_jitter, with_jitter = map(int, run_in_subprocess(code, without=()).split())
    assert with_jitter < 1.3 * without_jitter


def make_forecast_spec(series, **head):
    groups = np.repeat([f"g{index}" for index in range(len(series))], [*map(len, series)])
    pl.DataFrame({"product": groups, "units": np.concatenate(series).astype(float)}).write_csv("series.csv")
    data = {"train": "series.csv", "group": "product"}
    return {"data": data, "model": {"units": 32, "head": {"type": "forecast", "horizon": 4} | head}}


def run_backtest(series, training_rows, **head):
    """Return the run, and its forecasts and the actual values after `training_rows` as [series, origins, horizon]."""
    run = rnnbuild.fit(make_forecast_spec([values[:training_rows] for values in series], **head), quiet=True)
    origins = range(training_rows, len(series[0]) - 4)
    predictions = run.predict([values[origin - 32 : origin, None] for values in series for origin in origins])
    actuals = np.array([[values[origin : origin + 4] for origin in origins] for values in series])
    return run, np.reshape([prediction["values"] for prediction in predictions], actuals.shape), actuals


def make_demand(rng, row_count=1500):
    return (rng.random(row_count) < 0.25) * rng.integers(1, 9, row_count)


def make_season(rng, row_count=700):
    return 3 + np.sin(np.arange(row_count) * np.pi / 6) + rng.normal(0, 0.05, row_count)


@pytest.mark.parametrize("scales", [(1, 1, 1), (1, 100, 10_000)])
def test_mostly_zero_demand_is_forecast_without_bias(scales):
    rng = np.random.default_rng(0)
    _, forecasts, _ = run_backtest([make_demand(rng) * scale for scale in scales], 800)
    assert forecasts.mean(axis=(1, 2)) / scales == pytest.approx([0.25 * 4.5] * 3, rel=0.2)
    assert forecasts.min() >= 0


@pytest.mark.parametrize(("scale", "offset"), [(10, 0), (1e6, 0), (1, 1000)])
def test_a_small_series_beside_a_large_one_is_learnt(scale, offset):
    rng = np.random.default_rng(0)
    run, forecasts, actuals = run_backtest([make_season(rng), make_season(rng) * scale + offset], 600)
    rmse = np.sqrt(np.mean((forecasts - actuals) ** 2, axis=(1, 2)))
    assert (rmse / [1, scale] < 0.09).all()  # The noise is 0.05, and the last value scores 0.9.
    scores = [record["validation"] for record in run.metrics["history"]]
    assert run.metrics["best_epoch"] == 1 + np.argmin([score["group_scaled_mse"] for score in scores])


FORECAST_DEFAULTS = {
    "seasonal": (lambda rng: [make_season(rng), make_season(rng)], ("mae", True, "global")),
    "one_growing_series": (lambda rng: [make_season(rng) * np.linspace(1, 50, 700)], ("mae", True, "global")),
    "constant_group": (lambda rng: [make_season(rng), np.full(700, 3.0)], ("mae", True, "global")),
    "magnitudes": (lambda rng: [make_season(rng), 10 * make_season(rng)], ("mae", True, "window")),
    "intermittent": (lambda rng: [make_demand(rng), make_demand(rng)], ("mse", False, "global")),
    "zero_at_night": (lambda rng: [np.maximum(make_season(rng) - 3, 0)], ("mse", True, "global")),
    "skewed": (lambda rng: [rng.lognormal(0, 1, 700) for _ in range(3)], ("mse", True, "global")),
}


@pytest.mark.parametrize("name", FORECAST_DEFAULTS)
@pytest.mark.parametrize(("scale", "offset", "order"), [(1, 0, 1), (-1e-4, 0.03, 1), (1e5, 2e6, -1)])
def test_forecast_defaults_ignore_units_offsets_and_the_order_of_groups(name, scale, offset, order):
    make_series, expected = FORECAST_DEFAULTS[name]
    series = [values * scale + offset for values in make_series(np.random.default_rng(0))][::order]
    head = prepare_training(load_spec(make_forecast_spec(series))).spec.model.head
    assert (head.loss, head.relative, head.scaling) == expected


# Nine targets of 0 and one of 10 have a deviation of 3. Huber's minimum is where 9 * p / 3 balances one clipped error.
@pytest.mark.parametrize(("loss", "expected"), [(None, 1.0), ("mse", 1.0), ("mae", 0.0), ("huber", 1 / 3)])
def test_loss_determines_prediction_for_constant_input(loss, expected):
    synthetic_data.write_file("train.txt", ("10 x\n" + "0 x\n" * 9) * 5)
    synthetic_data.write_file("validation.txt", "10 x\n" + "0 x\n" * 9)
    model = {"units": 4, "dropout": 0, "token_dropout": 0, "head": {"type": "regress", "loss": loss}}
    train = {"epochs": 80, "batch_size": 50, "learning_rate": 0.01}
    data = {"train": "train.txt", "validation": "validation.txt"}
    run = rnnbuild.fit({"data": data, "model": model, "train": train}, quiet=True)
    assert run.predict(["x"])[0]["values"] == pytest.approx([expected], abs=0.1)


def test_error_metrics_in_chunks_match_numpy(monkeypatch):
    monkeypatch.setattr("rnnbuild.model.heads.metrics.METRIC_CHUNK_VALUES", 40)
    rng = np.random.default_rng(0)
    values, predictions = rng.normal(size=(30, 2)), rng.normal(size=(25, 5, 2))
    values[7, 1] = np.nan
    sequences = Ragged(values, np.arange(25), np.full(25, 5))
    head = create_head(ModelOptions(head="forecast"), Encoding(targets=[Column("a", scale=2), Column("b", scale=0.5)]))
    errors = predictions - np.array([values[start : start + 5] for start in range(25)])
    expected = [np.nanmean((errors / [2, 0.5]) ** 2), np.nanmean(errors**2) ** 0.5, np.nanmean(np.abs(errors))]
    assert list(head.compute_metrics(predictions, Examples(sequences, sequences)).values()) == pytest.approx(expected)
    assert head.compute_class_metrics(predictions, Examples(sequences, sequences))["b"]["mae"] == pytest.approx(
        np.nanmean(abs(errors[..., 1]))
    )


def test_a_horizon_that_exceeds_memory_fails_before_training():
    pl.DataFrame({"x": np.sin(np.arange(2_000_000) / 9)}).write_parquet("long.parquet")
    data, head = {"train": "long.parquet", "validation": 0}, {"type": "forecast", "horizon": 900_000}
    with pytest.raises(RnnbuildError, match=r"horizon of 900,000 would need .* GiB.*`model.head.horizon`"):
        rnnbuild.fit({"data": data, "model": {"units": 4, "head": head}}, quiet=True)
