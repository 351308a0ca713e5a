"""Exports match the trained model, also in a process that has no rnnbuild, and replace only their own files."""

import json
import pickle
import shutil
import signal
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import rnnbuild
from rnnbuild import RnnbuildError
from rnnbuild.data.text.vocabulary import encode_all
from rnnbuild.export.formats import tflite_runner
from rnnbuild.export.formats.saved_model import SavedModelFormat
from rnnbuild.export.formats.tflite import TfliteFormat
from rnnbuild.graph.cells import CELLS
from rnnbuild.layers.backends import tf_ops
from rnnbuild.model.layers import TokenLogitsConfig
from rnnbuild.spec.task import OutputAxis, TargetType
from tests.support import synthetic_data
from tests.support.assertions import assert_close, list_operators, perturb_weights, read_directory, run_in_subprocess
from tests.support.export_jobs import get_catalog_context, get_trained_outputs, make_export_context, write_export
from tests.support.model_catalog import MODEL_CATALOG

LENGTHS = (1, 7, 60)  # Training saw 3 to 40 steps of a series, and at most 15 words.
WORDS = [
    "Good",
    "film!",
    "ÄPFEL",
    "A\u0308pfel",
    "ДОМ",
    "ΝΕΡΟ",
    "unseen",
    "😀",
    "the\u00a0cat",
    "好看",
    "Zyx",
    "zwizzing",
    "<unk>",
]

LITERT_SCRIPT = """
    import pickle, runpy
    inputs = pickle.load(open("inputs.pickle", "rb"))
    model = runpy.run_path("moved/run.py")["Model"]()
    pickle.dump([model.run(model.encode(example)) for example in inputs * 2], open("litert.pickle", "wb"))
    model.predict(inputs[0])
"""
SAVED_MODEL_SCRIPT = """
    import pickle, tensorflow as tf
    if sys.argv[1] == "wordpiece":
        import tensorflow_text
    serve = tf.saved_model.load("moved/saved_model/1").signatures["serving_default"]
    (name, spec), = serve.structured_input_signature[1].items()
    inputs = pickle.load(open("inputs.pickle", "rb"))
    batches = [serve(**{name: tf.constant([example], spec.dtype)}) for example in inputs]
    outputs = [{key: tensor.numpy()[0] for key, tensor in batch.items()} for batch in batches]
    pickle.dump(outputs, open("saved_model.pickle", "wb"))
"""


def generate_inputs(run):
    """Return inputs for `run.predict`, of each of `LENGTHS`."""
    config, rng = run.model.config, np.random.default_rng(0)
    if config.encoding.tokenizer:
        sentences = [rng.choice(WORDS, length).tolist() for length in LENGTHS]
        return sentences if config.task.decoder else ["", *map(" ".join, sentences)]

    def generate_column(column, length):
        if column.categories:
            return rng.integers(-1, column.width, length)
        return rng.normal(column.mean, column.scale, length)

    lengths = LENGTHS
    if config.window and config.task.output_axis is not OutputAxis.HORIZON:
        lengths = np.minimum(LENGTHS, config.window)  # A longer input would be split into windows.
    features = config.encoding.features
    return [np.stack([generate_column(column, length) for column in features], 1).tolist() for length in lengths]


def read_pickle(path):
    return pickle.loads(Path(path).read_bytes())


def run_litert_script(inputs, script=LITERT_SCRIPT):
    """Return the outputs of two passes of the exported `run.py` over `inputs`, in a process with only LiteRT."""
    Path("inputs.pickle").write_bytes(pickle.dumps(inputs))
    run_in_subprocess(script, without=["rnnbuild", "tensorflow", "keras"])
    return read_pickle("litert.pickle")


def run_saved_model_script(inputs, uses_wordpiece):
    """Return the outputs of the SavedModel, in a process with only TensorFlow."""
    Path("inputs.pickle").write_bytes(pickle.dumps(inputs))
    if uses_wordpiece:
        run_in_subprocess(SAVED_MODEL_SCRIPT, "wordpiece", without=["rnnbuild"])
    else:
        run_in_subprocess(SAVED_MODEL_SCRIPT, "", without=["rnnbuild", "tensorflow_text"])
    return read_pickle("saved_model.pickle")


def assert_records_equal(actual_records, expected_records):
    for actual, expected in zip(actual_records, expected_records, strict=True):
        assert actual.keys() == expected.keys()
        for key, value in expected.items():
            if key in ("values", "probabilities", "log_probability", "perplexity"):
                assert actual[key] == pytest.approx(np.array(value) if key == "values" else value, rel=1e-5, abs=1e-5)
            else:
                assert actual[key] == value


def assert_outputs_match_record(litert_output, served, record, labels):
    """Assert that the raw outputs of LiteRT and of the SavedModel are those of a record of `run.predict`."""
    if "tags" in record:
        assert [labels[tag] for tag in litert_output] == [tag.decode() for tag in served["tags"]] == record["tags"]
    elif "log_probability" in record:
        assert served["log_probability"] == pytest.approx(record["log_probability"], rel=1e-5)
        assert_close(litert_output, served["probabilities"], 1e-5)
    elif "values" in record:
        np.testing.assert_allclose([litert_output, served["values"]], [record["values"]] * 2, rtol=1e-6, atol=1e-5)
    else:
        expected = [record["probabilities"][label] for label in labels]
        np.testing.assert_allclose([litert_output, served["probabilities"]], [expected] * 2, atol=1e-5)
        assert served.get("label", b"").decode() == record.get("label", "")


@pytest.mark.parametrize("name", MODEL_CATALOG)
def test_exports_match_the_trained_model_without_rnnbuild(name, tmp_path):
    spec = synthetic_data.make_spec(name, tmp_path / "data", epochs=2, learning_rate=0.02)
    rnnbuild.fit(spec, "run", quiet=True)
    shutil.rmtree("data")
    run = rnnbuild.load(Path("run").rename("renamed"))
    manifest = run.export(saved_model=True, tflite=True, micro=True, c=True)
    assert all(file.get("largest_difference", 0) <= 1e-5 for file in manifest["files"].values())

    # This cell normalises its input, which magnifies the rounding of a quiet signal.
    options = {"tolerance": 0.1} if name == "own_operations" else {}
    quantized = run.export("quantized", tflite=True, micro=True, c=True, quantize=True, **options)
    max_difference = options.get("tolerance", 0.05)
    assert all(0 <= file.get("largest_difference", 0) < max_difference for file in quantized["files"].values())

    inputs, tokenizer = generate_inputs(run), run.model.config.encoding.tokenizer
    records = run.predict(inputs)
    for path in ("model.tflite", "saved_model"):
        assert_records_equal(rnnbuild.load(f"renamed/export/{path}").predict(inputs), records)

    Path("renamed/export").rename("moved")
    shutil.rmtree("renamed")
    expected_names = {"c", "export.json", "micro", "model.tflite", "run.py", "saved_model"}
    assert {path.name for path in Path("moved").iterdir()} == expected_names
    assert "WHILE" in list_operators("moved/model.tflite") and "CUSTOM" not in list_operators("moved/model.tflite")

    uses_wordpiece = tokenizer and tokenizer.kind == "wordpiece"
    served_outputs = run_saved_model_script(inputs, uses_wordpiece)
    litert_outputs = run_litert_script(encode_all(tokenizer, inputs) if uses_wordpiece else inputs)
    first_pass, second_pass = litert_outputs[: len(inputs)], litert_outputs[len(inputs) :]
    for first, second, served, record in zip(first_pass, second_pass, served_outputs, records, strict=True):
        np.testing.assert_array_equal(first, second)
        assert_outputs_match_record(first, served, record, manifest["labels"])


@pytest.fixture
def run(tmp_path):
    return rnnbuild.fit(synthetic_data.make_spec("rnn", tmp_path, epochs=1), "run", quiet=True)


def test_failed_export_leaves_the_run_unchanged(run, monkeypatch):
    run.export()
    before = read_directory("run")
    with monkeypatch.context() as patch:
        patch.setitem(tf_ops.OP_FUNCTIONS, "tanh", lambda values: 1.01 * tf.tanh(values))
        with pytest.raises(RnnbuildError, match="differs from the trained model"):
            run.export()
    assert read_directory("run") == before


def test_manifest_accumulates_formats_and_other_files_are_preserved(run):
    synthetic_data.write_file("app/run.py", "user content")
    with pytest.raises(RnnbuildError, match=r"run\.py exists and is not from an earlier export"):
        run.export("app", tflite=True)
    run.export("out", tflite=True)
    user_file = synthetic_data.write_file("out/c/main.c", "user content")
    for _ in range(2):
        run.export("out", c=True, saved_model=True)
    assert Path(user_file).read_text() == "user content"
    manifest = json.loads(Path("out/export.json").read_text())
    assert (manifest["labels"], manifest["features"]) == (["a", "b", "c"], ["channel_1", "channel_2", "channel_3"])
    assert manifest["files"]["tflite"]["signatures"]["serving_default"] == {
        "inputs": {"features": {"type": "float32", "shape": [1, None, 3]}},
        "outputs": {"probabilities": {"type": "float32", "shape": [1, 3]}},
    }
    assert set(manifest["files"]["saved_model"]["signatures"]["with_lengths"]["inputs"]) == {"features", "lengths"}

    synthetic_data.write_file("one.csv", "channel_3,channel_1,channel_2\n101000,2,0\n101020,1.5,0.1\n")
    stdout = run_in_subprocess("import runpy; runpy.run_path('out/run.py', run_name='__main__')", "one.csv")
    expected = run.predict([[[2, 0, 101_000], [1.5, 0.1, 101_020]]])[0]
    assert json.loads(stdout)["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)

    perturb_weights(run.model)
    manifest = run.export("out")
    assert list(manifest["files"]) == ["saved_model"]
    assert manifest["outdated"] == ["model.tflite", "run.py", "c/model.c", "c/model.h"]


@pytest.mark.parametrize("options", [{}, {"depth": 2}, {"bidirectional": True}], ids=["single", "stacked", "both"])
@pytest.mark.parametrize("cell", CELLS)
def test_every_cell_uses_builtin_operators_at_any_length(cell, options, tmp_path):
    model = {"cell": cell, "units": 5} | options
    context = make_export_context({"data": synthetic_data.write_series(tmp_path), "model": model})
    write_export(TfliteFormat(context))
    assert not any(op.startswith(("CUSTOM", "FLEX")) or "LIST" in op for op in list_operators("model.tflite"))
    inputs = [context.sample.inputs.flatten()[:length] for length in LENGTHS]
    actual = run_litert_script(inputs, LITERT_SCRIPT.replace("moved/", ""))
    np.testing.assert_allclose(actual, get_trained_outputs(context, inputs) * 2, atol=1e-5)


def test_sigint_does_not_interrupt_publishing(run, monkeypatch):
    run.export()
    original_replace = Path.replace
    interrupted_paths = []

    def replace_with_sigint(source, destination):
        if destination.name == "variables.index":
            interrupted_paths.append(destination)
            signal.raise_signal(signal.SIGINT)
        return original_replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace_with_sigint)
    run.export()
    assert interrupted_paths and Path("run/export/saved_model/1/saved_model.pb").exists()


@pytest.mark.parametrize("name", ["fastgrnn", "own_cell"])
def test_runner_script_predicts_the_same_windows_as_the_run(name, tmp_path):
    spec = synthetic_data.make_spec(name, tmp_path, epochs=1)
    run = rnnbuild.fit(spec, "run", quiet=True)
    run.export(".", tflite=True)
    expected = run.predict("log.csv")
    actual = list(tflite_runner.Model("model.tflite").predict_file("log.csv"))
    assert len(expected) > 30
    for key in ("rows", "labels", "tags"):
        assert [record.get(key) for record in actual] == [record.get(key) for record in expected]


@pytest.mark.parametrize("name", ["gru_none", "fastgrnn", "words"])
def test_commands_accept_an_exported_file(name, tmp_path, command):
    spec = synthetic_data.make_spec(name, tmp_path / "secret directory", epochs=2)
    rnnbuild.fit(spec, "run", quiet=True).export(tflite=True, saved_model=True)
    shutil.copytree("run/export", "elsewhere")
    data = "--data", spec["data"]["train"]
    for model, arguments in (("run/export/model.tflite", ()), ("elsewhere/saved_model/1", data)):
        expected, actual = (json.loads(command("evaluate", path, "--json", *arguments)) for path in ("run", model))
        assert actual["examples"] == expected["examples"]
        assert actual["metrics"] == pytest.approx(expected["metrics"], rel=1e-4)
    assert "--data" in command("evaluate", "elsewhere/model.tflite", fails=True)
    assert "already an export" in command("export", "elsewhere/model.tflite", fails=True)
    assert "secret" not in json.dumps(tflite_runner.Model("elsewhere/model.tflite").metadata)
    if name == "words":
        expected, actual = (
            command("sample", path, "--seed", 1, "--prompt", "the") for path in ("run", "elsewhere/model.tflite")
        )
        assert actual == expected
    assert "not a complete export" in command(
        "predict", synthetic_data.write_file("truncated.tflite", "TFL3"), *data, fails=True
    )


def test_second_export_preserves_user_files_inside_the_saved_model(run):
    run.export("out")
    user_files = ["assets.extra/tf_serving_warmup_requests", "notes.txt", "variables/notes.txt", "more/deep"]
    for name in user_files:
        synthetic_data.write_file(f"out/saved_model/1/{name}", name)
    perturb_weights(run.model)
    run.export("out")
    assert [Path("out/saved_model/1", name).read_text() for name in user_files] == user_files
    rows = np.float32(generate_inputs(run)[1])
    served = tf.saved_model.load("out/saved_model/1").signatures["serving_default"](features=rows[None])
    assert_close(served["probabilities"], tf.nn.softmax(run.model(rows[None])))

    run.export("out", tflite=True)
    Path("out/run.py").unlink()
    synthetic_data.write_file("out/run.py/notes.txt", "user content")
    with pytest.raises(RnnbuildError, match=r"run\.py exists and is not from an earlier export"):
        run.export("out", tflite=True)


def test_export_directory_loads_its_newest_model(run):
    run.export("out", c=True)
    with pytest.raises(RnnbuildError, match=r"no SavedModel or model\.tflite"):
        rnnbuild.load("out")
    run.export("out", tflite=True)
    assert rnnbuild.load("out").path == Path("out/model.tflite")
    run.export("out")
    assert rnnbuild.load("out").path == Path("out/saved_model/1")
    perturb_weights(run.model)
    run.export("out", tflite=True)
    assert rnnbuild.load("out").path == Path("out/model.tflite")


def test_runner_script_matches_column_names_and_categories_like_the_run():
    places = ["café", "rue", "Åsa"]
    rows = "".join(f"{n // 10},{n % 7},{places[n // 10 % 3]},{n // 10 % 3}\n" for n in range(300))
    synthetic_data.write_file("train.csv", "who,durée_totale,place,act\n" + rows)
    data = {"train": "train.csv", "target": "act", "group": "who", "features": ["durée_totale", "place"]}
    run = rnnbuild.fit({"data": data, "model": {"units": 4}, "train": {"epochs": 1}}, "run", quiet=True)
    run.export("out", tflite=True)
    synthetic_data.write_file(
        "new.csv", unicodedata.normalize("NFD", "who,PLACE ,Durée totale\n1,café,3\n1,Åsa,4\n,,\n")
    )
    stdout = run_in_subprocess("import runpy; runpy.run_path('out/run.py', run_name='__main__')", "new.csv")
    assert json.loads(stdout)["probabilities"] == pytest.approx(run.predict("new.csv")[0]["probabilities"], abs=1e-6)
    for text, message in (
        ("place,durée_totale\n,3\n", "missing value"),
        ("Place,PLACE,durée_totale\na,b,3", "one column"),
    ):
        with pytest.raises(ValueError, match=message):
            next(tflite_runner.Model("out/model.tflite").predict_file(synthetic_data.write_file("bad.csv", text)))


@pytest.mark.parametrize("name", ["gru", "lstm_projected", "words", "characters"])
def test_saved_model_with_step_stores_its_weights_once(name):
    context = get_catalog_context(name)
    assert "step" in write_export(SavedModelFormat(context)).load(Path()).interface["signatures"]
    stored = tf.train.list_variables("saved_model/1/variables/variables")
    matrices = sorted(tuple(shape) for _, shape in stored if len(shape) == 2)
    expected = [tuple(weight.shape) for weight in context.network.weights if weight.ndim == 2]
    if context.task.target_type is TargetType.TOKEN:  # `step` has a transposed copy of the output matrix.
        logits_layer = context.network.config.find_layer(TokenLogitsConfig)
        expected.append((logits_layer.input_width, logits_layer.output_width))
    assert matrices == sorted(expected)
