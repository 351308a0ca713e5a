"""The report's section on predictions. Its contents follow from the task's target type and output axis."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rnnbuild.data.encoding import Encoding
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.inference.keras_engine import KerasEngine
from rnnbuild.inference.sampling import SamplingOptions, generate_text
from rnnbuild.model.heads.base import Predictions, flatten
from rnnbuild.runs.report.charts import Chart, Series
from rnnbuild.spec.task import OutputAxis, TargetType
from rnnbuild.utils.arrays import Array

MAX_CONFUSION_LABELS = 20
MAX_ERROR_ROWS = 8
MAX_LISTED_TAGS = 4  # For each example.
MAX_SCATTER_POINTS = 400
MAX_CHARTS = 4
MAX_TEXT_LENGTH = 240
MIN_HISTORY_STEPS = 24
SAMPLE_LENGTH = 120
SAMPLE_TEMPERATURES = 0.6, 1.0
LABEL_ERROR_COLUMNS = "Example", "Target", "Prediction", "Confidence"


class Table(NamedTuple):
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]


class ConfusionMatrix(NamedTuple):
    rows: list[tuple[str, list[int], int]]  # A target label, the count of each predicted label, and its total count.
    omitted_label_count: int


@dataclass(frozen=True)
class PredictionSection:
    charts: list[Chart] = field(default_factory=list)
    samples: list[tuple[float, str]] = field(default_factory=list)  # A temperature, and the text generated at it.
    confusion: ConfusionMatrix | None = None
    errors: Table | None = None


def build_prediction_section(engine: KerasEngine, examples: Examples, predictions: Predictions) -> PredictionSection:
    """Return the section for `predictions` on `examples`. It is empty for a task that has no suitable view."""
    task, encoding = engine.head.task, engine.head.encoding
    match task.target_type, task.output_axis:
        case TargetType.TOKEN, _:
            return PredictionSection(samples=_generate_samples(engine))
        case TargetType.NUMBER, OutputAxis.HORIZON:
            return PredictionSection(charts=_build_forecast_charts(examples, predictions, encoding))
        case TargetType.NUMBER, _:
            return PredictionSection(charts=_build_scatter_charts(examples, predictions, encoding))
        case TargetType.LABEL, OutputAxis.STEP:
            confusion = _count_confusions(examples, predictions.flatten())
            return PredictionSection(confusion=confusion, errors=_list_tag_errors(examples, predictions))
        case TargetType.LABEL, OutputAxis.SEQUENCE:
            confusion = _count_confusions(examples, predictions.argmax(axis=1))
            return PredictionSection(confusion=confusion, errors=_list_label_errors(examples, predictions))
        case TargetType.MULTI_LABEL, OutputAxis.SEQUENCE:
            return PredictionSection(errors=_list_multi_label_errors(examples, predictions))
    return PredictionSection()


def _generate_samples(engine: KerasEngine) -> list[tuple[float, str]]:
    samples = []
    for temperature in SAMPLE_TEMPERATURES:
        options = SamplingOptions(length=SAMPLE_LENGTH, temperature=temperature, seed=0)
        samples.append((temperature, "".join(generate_text(engine, options))))
    return samples


def _select_largest_errors(errors: Array) -> Array:
    """Return the indices of up to MAX_ERROR_ROWS non-zero `errors`, largest first."""
    return np.argsort(-errors)[: min(MAX_ERROR_ROWS, np.count_nonzero(errors))]


def _list_label_errors(examples: Examples, probabilities: Array) -> Table:
    """Return the wrong predictions with the highest confidence."""
    targets, predicted = flatten(examples.targets), probabilities.argmax(axis=1)
    confidences = np.where(predicted == targets, 0, probabilities.max(axis=1))
    rows: list[tuple[str, ...]] = []
    for index in _select_largest_errors(confidences):
        target, prediction = examples.labels[targets[index]], examples.labels[predicted[index]]
        rows.append((_describe_example(examples, index), target, prediction, f"{confidences[index]:.0%}"))
    return Table(LABEL_ERROR_COLUMNS, rows)


def _list_multi_label_errors(examples: Examples, probabilities: Array) -> Table:
    """Return the examples with the most confident wrong prediction for any label."""
    targets = flatten(examples.targets)
    max_errors = np.abs(probabilities - targets).max(axis=1)
    confidences = np.where(max_errors > 0.5, max_errors, 0)

    def format_labels(values: Array) -> str:
        return ", ".join(examples.labels[index] for index in np.flatnonzero(values > 0.5)) or "none"

    rows: list[tuple[str, ...]] = []
    for index in _select_largest_errors(confidences):
        target, prediction = format_labels(targets[index]), format_labels(probabilities[index])
        rows.append((_describe_example(examples, index), target, prediction, f"{confidences[index]:.0%}"))
    return Table(LABEL_ERROR_COLUMNS, rows)


def _list_tag_errors(examples: Examples, tags: Ragged) -> Table:
    """Return the examples with the most wrong tags."""
    assert isinstance(examples.targets, Ragged)
    error_counts = np.add.reduceat(tags.flatten() != examples.targets.flatten(), tags.starts, dtype=int)
    rows: list[tuple[str, ...]] = []
    for index in _select_largest_errors(error_counts):
        predicted = tags[np.array([index])].flatten()
        targets = examples.targets[np.array([index])].flatten()
        details = []
        for step in np.flatnonzero(predicted != targets)[:MAX_LISTED_TAGS]:
            position = examples.texts[index][step] if examples.texts else step + 1
            details.append(f"{position}: {examples.labels[predicted[step]]}, expected {examples.labels[targets[step]]}")
        count = f"{error_counts[index]} of {len(predicted)}"
        rows.append((_describe_example(examples, index), "; ".join(details), count))
    return Table(("Example", "First wrong tags", "Errors"), rows)


def _count_confusions(examples: Examples, predicted: Array) -> ConfusionMatrix:
    """Return the confusion matrix of the most frequent target labels. `predicted` has a label index for each target."""
    labels, targets = examples.labels, flatten(examples.targets)
    target_counts = np.bincount(targets, minlength=len(labels))
    indices = np.sort(np.argsort(-target_counts, kind="stable")[:MAX_CONFUSION_LABELS])
    rows = []
    for index in indices:
        counts = np.bincount(predicted[targets == index], minlength=len(labels))
        rows.append((labels[index], counts[indices].tolist(), int(target_counts[index])))
    return ConfusionMatrix(rows, len(labels) - len(indices))


def _build_scatter_charts(examples: Examples, predictions: Predictions, encoding: Encoding) -> list[Chart]:
    """Return a chart of predicted against actual values for each of the first targets."""
    all_targets = flatten(examples.targets)
    rows = np.random.default_rng(0).permutation(len(all_targets))[:MAX_SCATTER_POINTS]
    actual = encoding.add_target_offsets(all_targets[rows])
    predicted = encoding.add_target_offsets(flatten(predictions)[rows])
    charts = []
    for index, target in enumerate(encoding.targets[:MAX_CHARTS]):
        limits = [np.nanmin(actual[:, index]), np.nanmax(actual[:, index])]
        series = [
            Series("predicted", actual[:, index], predicted[:, index], "dots"),
            Series("zero error", limits, limits, "dashed"),
        ]
        charts.append(Chart(target.name, "actual value", series))
    return charts


def _build_forecast_charts(examples: Examples, forecasts: Array, encoding: Encoding) -> list[Chart]:
    """Return charts of evenly spaced examples and targets, each with its recent history."""
    assert isinstance(examples.targets, Ragged)
    feature_names = [feature.name for feature in encoding.features]
    horizon = forecasts.shape[1]
    history_length = max(3 * horizon, MIN_HISTORY_STEPS)
    charts = []
    for chart_index, example_index in enumerate(np.linspace(0, len(examples) - 1, MAX_CHARTS).astype(int)):
        target_index = chart_index * len(encoding.targets) // MAX_CHARTS
        target = encoding.targets[target_index]
        selection = np.array([example_index])
        history = examples.inputs[selection].flatten()[-history_length:, feature_names.index(target.name)]
        actual = np.concatenate([history, examples.targets[selection].flatten()[:, target_index]])
        forecast = np.array([history[-1], *forecasts[example_index, :, target_index]])
        steps = np.arange(1 - len(history), horizon + 1)
        offset = np.float64(target.offset)
        series = [
            Series("forecast", steps[-horizon - 1 :], offset + forecast),
            Series("actual", steps, offset + actual),
        ]
        charts.append(Chart(f"{target.name}, {_describe_example(examples, example_index)}", "steps ahead", series))
    return charts


def _describe_example(examples: Examples, index: int) -> str:
    """Return the start of the example's text, or else its location in the data."""
    if examples.texts:
        text = examples.texts[index]
        text = text if isinstance(text, str) else " ".join(text)
        return text if len(text) <= MAX_TEXT_LENGTH else text[:MAX_TEXT_LENGTH] + "…"
    locations = [
        f"{key} {' to '.join(map(str, np.atleast_1d(values[index])))}" for key, values in examples.origins.items()
    ]
    return ", ".join(locations) or f"example {index + 1}"
