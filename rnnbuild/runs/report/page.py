"""Collects the report's sections and renders its template."""

from typing import Any, NamedTuple

import jinja2
import numpy as np

from rnnbuild.data.examples import Examples
from rnnbuild.inference.keras_engine import KerasEngine
from rnnbuild.layers import Network
from rnnbuild.model.heads.base import Predictions
from rnnbuild.model.layers import ForecastWindowConfig, RecurrentConfig
from rnnbuild.runs.report.charts import Chart, Series, render_charts, render_heat_map
from rnnbuild.runs.report.diagnostics import LayerDiagnostics, diagnose_layer
from rnnbuild.runs.report.findings import describe_layer, describe_training
from rnnbuild.runs.report.predictions import build_prediction_section
from rnnbuild.spec import Spec
from rnnbuild.utils.arrays import Array, ceil_div

MAX_PROBED_SEQUENCES = 8
MAX_PROBED_STEPS = 200
MAX_PROBED_LAYERS = 4
TIME_CONSTANT_RANGE = 0.1, 1e4


class LayerSummary(NamedTuple):
    title: str
    details: str
    weight_count: int


def render_report(
    name: str, spec: Spec, engine: KerasEngine, metrics: dict[str, Any], examples: Examples, predictions: Predictions
) -> str:
    """Return the HTML page. `examples` and `predictions` are those of the last split that `metrics` scores."""
    network, config = engine.network, engine.network.config
    diagnostics = _diagnose_layers(network, examples)
    median_steps = ceil_div(int(np.median(examples.inputs.lengths)), config.patch)
    findings = [*describe_training(metrics, config.task.higher_is_better), *metrics.get("findings", [])]
    heat_maps = []
    for number, layer in diagnostics.items():
        findings += describe_layer(number, layer, config, median_steps)
        for title, values in layer.activations.items():
            heat_maps.append((f"Layer {number}, {title}", len(values), render_heat_map(values)))

    prediction_section = build_prediction_section(engine, examples, predictions)
    charts = {
        "training": _build_training_charts(metrics, spec.train.clipnorm),
        "predictions": prediction_section.charts,
        "diagnostics": _build_diagnostic_charts(diagnostics),
    }
    svg_elements = iter(render_charts([chart for section in charts.values() for chart in section]))
    figures = {key: [(chart, next(svg_elements)) for chart in section] for key, section in charts.items()}

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rnnbuild.runs.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.jinja").render(
        name=name,
        metrics=metrics,
        findings=findings,
        layers=_summarize_layers(network),
        weight_count=network.count_params(),
        is_bidirectional=config.directions == 2,
        figures=figures,
        predictions=prediction_section,
        heat_maps=heat_maps,
    )


def _diagnose_layers(network: Network, examples: Examples) -> dict[int, LayerDiagnostics]:
    """Return the forward direction's diagnostics by layer number, on long sequences truncated to a common length."""
    lengths = examples.inputs.lengths
    long_indices = np.flatnonzero(lengths >= np.percentile(lengths, 90, method="lower"))
    sequences = examples.inputs[np.random.default_rng(0).permutation(long_indices)[:MAX_PROBED_SEQUENCES]]
    inputs = sequences.to_padded()
    if not network.config.find_layer(ForecastWindowConfig):  # That layer requires its whole window.
        inputs = inputs[:, : min(sequences.lengths.min(), MAX_PROBED_STEPS * network.config.patch)]
    layer_inputs: list[Any] = []
    network.run_recurrent_layers(network.embed(inputs, None), layer_inputs=layer_inputs)
    diagnostics = {}
    for index in np.unique(np.linspace(0, len(layer_inputs) - 1, MAX_PROBED_LAYERS).astype(int)).tolist():
        layer = network.recurrent_layers[index]
        names = [weight.name for weight in layer.equations.weights]
        weights = dict(zip(names, layer.get_weights(), strict=False))  # The backward direction's weights follow.
        probed_inputs = np.asarray(layer_inputs[index])[:MAX_PROBED_SEQUENCES, -MAX_PROBED_STEPS:]
        diagnostics[index + 1] = diagnose_layer(layer.equations.inference_equations, weights, probed_inputs)
    return diagnostics


def _summarize_layers(network: Network) -> list[LayerSummary]:
    """Return a summary of the input layer, each recurrent layer and the head."""
    config = network.config
    model, encoding = config.model, config.encoding
    if encoding.tokenizer and network.tokens:
        details = f"{len(encoding.tokenizer.vocabulary):,} tokens, width {config.input_width}"
        summaries = [LayerSummary("Embedding", details, network.tokens.count_params())]
    else:
        details = _format_count(len(encoding.features), "feature")
        if config.patch > 1:
            details += f", {config.patch} rows per step"
        summaries = [LayerSummary("Input scaling", details, 0)]

    cell_name = model.cell.rpartition(":")[2] if ":" in model.cell else model.cell.upper().replace("FAST", "Fast")
    gate_options = _format_options(model.gates.model_dump(exclude_defaults=True))
    for layer, layer_config in zip(network.recurrent_layers, config.get_layers(RecurrentConfig), strict=True):
        options = [_format_count(layer_config.units, "unit")]
        if layer_config.bidirectional:
            options.append("bidirectional")
        if layer_config.residual:
            options.append("residual")
        summaries.append(LayerSummary(cell_name, ", ".join(options + gate_options), layer.count_params()))

    head_options = {name: value for name, value in model.head if value}
    title = head_options.pop("type").title()
    details = ", ".join([*_format_options(head_options), _format_count(config.output_width, "output")])
    head_weight_count = network.count_params() - sum(summary.weight_count for summary in summaries)
    return [*summaries, LayerSummary(title, details, head_weight_count)]


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _format_options(options: dict[str, Any]) -> list[str]:
    return [name if value is True else f"{name} {value}" for name, value in options.items()]


def _build_training_charts(metrics: dict[str, Any], clipnorm: float | None) -> list[Chart]:
    history, best_epoch = metrics["history"], metrics["best_epoch"]
    epochs = [record["epoch"] for record in history]
    losses = [record["loss"] for record in history]
    charts = [Chart("Training loss", "epoch", [Series("loss", epochs, losses)])]
    if metric_name := next(iter(history[0].get("validation", ())), None):
        scores = [record["validation"][metric_name] for record in history]
        best_point = Series("best epoch", [best_epoch], [scores[best_epoch - 1]], "dots")
        charts.append(Chart(f"Validation {metric_name}", "epoch", [Series(metric_name, epochs, scores), best_point]))

    steps, median_norms, max_norms = np.array(metrics["norms"]).reshape(-1, 3).T
    norm_series = [Series("median", steps, median_norms)]
    if (median_norms != max_norms).any():
        norm_series.append(Series("maximum", steps, max_norms))
    caption = "Clipping is disabled."
    if clipnorm:
        norm_series.append(Series("clipnorm", [1, metrics["steps"]], [clipnorm, clipnorm], "dashed"))
        caption = f"{np.mean([record['clipped'] for record in history]):.0%} of steps were clipped."
    return [*charts, Chart("Gradient norm", "step", norm_series, log_y=True, caption=caption)]


def _build_diagnostic_charts(diagnostics: dict[int, LayerDiagnostics]) -> list[Chart]:
    decays, spectral_norms, time_constants = [], [], []
    for number, layer in diagnostics.items():
        name = f"layer {number}"
        decays.append(Series(name, np.arange(len(layer.gradient_decay)), layer.gradient_decay))
        spectral_norms.append(_build_percentile_series(name, layer.spectral_norms))
        for state, values in layer.time_constants.items():
            time_constants.append(_build_percentile_series(f"{name}, {state}", np.clip(values, *TIME_CONSTANT_RANGE)))
    return [
        Chart(
            "Gradient decay",
            "steps before the last",
            decays,
            log_y=True,
            caption="The norm of the state's gradient, relative to that at the last step.",
        ),
        Chart(
            "Largest singular value of the Jacobian",
            "percentile of steps",
            [*spectral_norms, Series("unit gain", [0, 100], [1, 1], "dashed")],
            caption="The maximum gain from one state to the next. Below 1, every gradient shrinks.",
        ),
        Chart(
            "Time constants, in steps",
            "percentile of units",
            time_constants,
            log_y=True,
            caption="The time in which a unit decays to 1/e, ignoring the other units.",
        ),
    ]


def _build_percentile_series(name: str, values: Array) -> Series:
    return Series(name, np.linspace(0, 100, len(values)), np.sort(values))
