"""The diagnostics on cells with closed-form results, the charts, and each head's page in a browser."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import tensorflow as tf
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rnnbuild
from rnnbuild.graph.cells import get_gates_type, trace_cell
from rnnbuild.layers import Recurrent
from rnnbuild.runs.report.charts import Chart, Series, render_charts
from rnnbuild.runs.report.diagnostics import diagnose_layer
from rnnbuild.runs.report.findings import describe_layer
from rnnbuild.spec import load_spec
from rnnbuild.training.setup import prepare_training
from tests.support import synthetic_data
from tests.support.assertions import perturb_weights
from tests.support.custom_cells import every_operation
from tests.support.firmware import require_programs

INPUTS = np.random.default_rng(0).normal(size=(4, 30, 3))
# The colours of the page's text, and of a chart's text, grid and data.
COLORS_SCRIPT = """[
    getComputedStyle(document.body).color,
    getComputedStyle(document.querySelector("svg text")).fill,
    getComputedStyle(document.querySelector("svg [style*='--border']")).stroke,
    getComputedStyle(document.querySelector("svg [style*='stroke: var(--series-0)']")).stroke,
]"""


def apply_linear_cell(cell, x):
    h = cell.state("h")
    return cell.update(h, cell.linear("new", x, h))


@pytest.mark.parametrize(
    ("gain", "time_constant", "finding"), [(0.5, 1 / np.log(2), "vanish after about 7"), (1.5, np.inf, "within 12")]
)
def test_linear_cell_diagnostics_match_closed_form(gain, time_constant, finding):
    weights = {"kernel": np.ones((3, 5)) * 1e-6, "recurrent_kernel": gain * np.eye(5)}
    diagnostics = diagnose_layer(
        trace_cell(apply_linear_cell, get_gates_type(apply_linear_cell)(), 3, 5), weights, INPUTS
    )
    np.testing.assert_allclose(diagnostics.gradient_decay, gain ** np.arange(30), rtol=1e-9)
    np.testing.assert_allclose(diagnostics.spectral_norms, gain, rtol=1e-6)
    np.testing.assert_allclose(diagnostics.time_constants["h"], time_constant)
    config = prepare_training(load_spec(synthetic_data.make_spec("rnn", Path()))).config
    assert finding in next(describe_layer(1, diagnostics, config, 30))


def test_lstm_with_open_forget_gate_preserves_gradient():
    weights = {
        "kernel": np.zeros((3, 16)),
        "recurrent_kernel": np.zeros((4, 16)),
        "bias": np.repeat([-30, 30, 0, -30], 4),
    }
    diagnostics = diagnose_layer(trace_cell("lstm", get_gates_type("lstm")(), 3, 4), weights, INPUTS)
    np.testing.assert_allclose(
        diagnostics.gradient_decay[1:], diagnostics.gradient_decay[1]
    )  # After one step, only the gradient of c remains.
    assert diagnostics.gradient_decay[-1] > 0.3 and diagnostics.spectral_norms == pytest.approx(1)
    assert diagnostics.time_constants["c"].min() > 1e9 > 1 > diagnostics.time_constants["h"].max()
    assert {name: round(values.mean()) for name, values in diagnostics.activations.items()} == {
        "input gate": 0,
        "forget gate": 1,
        "output gate": 0,
    }


@pytest.mark.parametrize(
    ("cell", "gates"), [("gru", {"reset": "before"}), ("lstm", {"peephole": True}), (every_operation, {})]
)
def test_spectral_norm_matches_tensorflow_jacobian(cell, gates):
    layer = Recurrent(cell, 4, gates, return_state=True, fused=False, dtype="float64")
    layer.build(INPUTS.shape)
    weights = {weight.name: weight.numpy() for weight in perturb_weights(layer, size=0.5).weights}
    widths = [state.width for state in layer.equations.states]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(state := tf.zeros((1, sum(widths)), tf.float64))
        new_state = tf.concat(layer(INPUTS[:1, :1], initial_state=tf.split(state, widths, 1))[1:], 1)
    jacobian = tape.jacobian(new_state, state, experimental_use_pfor=False)[0, :, 0]
    assert diagnose_layer(layer.equations, weights, INPUTS[:1, :1]).spectral_norms == pytest.approx(
        np.linalg.norm(jacobian, 2), rel=0.01
    )


def test_page_of_each_head_loads_offline_and_escapes_text(tmp_path):
    require_programs("chromium")
    markup_labels = ["</script><img src=http://127.0.0.1:9/x onerror=alert(1)>", "好 & <b>"]
    rows = "".join(f"{markup_labels[row % 2]} {row % 7},{markup_labels[row % 3 > 0]}\n" for row in range(60))
    text_data = {"train": synthetic_data.write_file("text.csv", "text,y\n" + rows), "text": "text", "target": "y"}
    column_name = r"$\frac{好}$ <b>"
    rows = "".join(f"{row % 5},{row % 7}\n" for row in range(100))
    series_data = {"train": synthetic_data.write_file("series.csv", f"x,{column_name}\n{rows}"), "target": column_name}
    specs_by_expected_text = {
        "Confusion matrix": {"data": text_data},
        column_name: {"data": series_data | {"window": 4}, "model": {"head": "regress"}, "train": {"epochs": 1}},
    }
    for name, expected_text in [
        ("crf_tagger", "First wrong tags"),
        ("words", "Temperature"),
        ("forecast", "steps ahead"),
        ("lstm_peephole", "actual value"),
        ("fastgrnn", "Confidence"),
    ]:
        specs_by_expected_text[expected_text] = synthetic_data.make_spec(name, tmp_path / name, epochs=1)
    runs = {text: rnnbuild.fit(spec, quiet=True) for text, spec in specs_by_expected_text.items()}

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for expected_text, run in runs.items():
            url = (run.path.absolute() / "report.html").as_uri()
            page = browser.new_page()
            events = []
            for event_name in ("console", "pageerror", "dialog", "request"):
                page.on(event_name, lambda event, events=events: events.append(event))
            page.goto(url)
            body = page.inner_text("body")
            assert [event.url for event in events] == [url]
            assert expected_text in body and "Gradient norm" in body and "nan" not in body.split()
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            ids = page.evaluate("[...document.querySelectorAll('[id]')].map(element => element.id)")
            assert len(ids) == len(set(ids))
            if expected_text == "Confusion matrix":
                assert all(label in body for label in markup_labels)
            light_colors = page.evaluate(COLORS_SCRIPT)
            page.emulate_media(color_scheme="dark")
            assert set(light_colors).isdisjoint(page.evaluate(COLORS_SCRIPT))


def get_y_tick_labels(svg):
    return [
        text.text for text in ElementTree.fromstring(svg).findall(".//{*}text") if "anchor: end" in text.get("style")
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("log_y", [False, True])
@pytest.mark.parametrize(
    "values", [[], [3.0], [0, 0], [np.nan, np.inf, 2], [0.31, 0.33], [1e-30, 1e30], [-2, -1]], ids=str
)
def test_chart_of_degenerate_values_has_ticks_independent_of_previous_chart(values, log_y):
    chart = Chart("title", "x", [Series("y", range(len(values)), values)], log_y)
    previous_chart = Chart("title", "x", [Series("y", [5, 9], [-700, 800])], not log_y)
    (svg,) = render_charts([chart])
    labels = get_y_tick_labels(svg)
    assert labels and len(labels) == len(set(labels)) and "nan" not in svg
    assert get_y_tick_labels(render_charts([previous_chart, chart])[1]) == labels


def test_charts_neither_read_nor_change_matplotlib_settings():
    charts = [Chart("title", "x", [Series("y", [1, 2], [10, 20]), Series("point", [1], [10], "dots")])]
    expected = render_charts(charts)
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path", "axes.ymargin": 0.4}):
        assert render_charts(charts) == expected
        assert matplotlib.rcParams["svg.fonttype"] == "path"


def test_tensorboard_logs_each_epoch(tmp_path):
    run = rnnbuild.fit(synthetic_data.make_spec("rnn", tmp_path, epochs=3), quiet=True, tensorboard=Path("logs"))
    logged = EventAccumulator("logs").Reload().Tensors("validation/accuracy")
    expected = [epoch["validation"]["accuracy"] for epoch in run.metrics["history"]]
    assert [float(tf.make_ndarray(event.tensor_proto)) for event in logged] == pytest.approx(expected)
