import json
import re
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import yaml
from keras import Variable

import rnnbuild
from rnnbuild import RnnbuildError
from rnnbuild.inference.keras_engine import KerasEngine
from rnnbuild.kernels.kernel import Kernel
from rnnbuild.layers import Network
from rnnbuild.spec import load_spec
from rnnbuild.spec.train import Train
from rnnbuild.training.optimizer import WeightUpdater
from rnnbuild.training.progress import ProgressDisplay
from rnnbuild.training.setup import prepare_training
from rnnbuild.training.trainer import Trainer
from tests.support import synthetic_data
from tests.support.assertions import assert_close, run_in_subprocess


def fit_model(data, model=None, out=None, **train):
    return rnnbuild.fit({"data": data, "model": {"units": 8} | (model or {}), "train": train}, out, quiet=True)


def run_optimizer(gradients, initial_value=0.0, **options):
    """Return the weights after one update for each gradient, and their average."""
    weight = Variable(np.full((2, 1), initial_value, np.float32))
    updater = WeightUpdater([weight], Train(**{"learning_rate": 1.0, "schedule": "constant"} | options), len(gradients))
    for gradient in gradients:
        apply_update(updater, [gradient])
    updater.assign_variables()
    return updater.weights[0].ravel(), weight.numpy().ravel()


def apply_update(updater, gradients):
    squared_norm = updater.load_gradients([tensor.numpy() for tensor in updater.flatten_gradients(gradients)])
    updater.apply_gradient(squared_norm**0.5)


def test_clipping_preserves_gradient_direction():
    for limit, expected in ((1.0, [0.6, 0.8]), (10.0, [3, 4]), (None, [3, 4])):
        train = Train(optimizer="sgd", learning_rate=1.0, schedule="constant", clipnorm=limit)
        updater = WeightUpdater([Variable(np.zeros(shape, np.float32)) for shape in (2, (1, 2))], train, 1)
        apply_update(updater, [tf.constant([3.0, 0.0]), tf.constant([[0.0, 4.0]])])
        assert [float(tf.norm(weight)) for weight in updater.weights] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "keras_type"),
    [("adamw", keras.optimizers.AdamW), ("rmsprop", keras.optimizers.RMSprop), ("sgd", keras.optimizers.SGD)],
)
def test_updates_match_keras_optimizers(name, keras_type):
    """The last variable is large enough to be divided between threads, and its gradient is sparse."""
    rng = np.random.default_rng(0)
    step_count = 40
    shapes = [(7, 3), (5,), (4001, 101)]
    initial_values = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    actual_variables = [Variable(values) for values in initial_values]
    expected_variables = [Variable(values) for values in initial_values]
    train = Train(optimizer=name, learning_rate=0.1, weight_decay=0.2, average=False)
    updater = WeightUpdater(actual_variables, train, step_count)
    schedule = keras.optimizers.schedules.CosineDecay(0.05, step_count - 1, warmup_target=0.1, warmup_steps=1)
    options = {"momentum": 0.9} if name == "sgd" else {}
    optimizer = keras_type(schedule, weight_decay=0.2, global_clipnorm=1.0, **options)
    optimizer.exclude_from_weight_decay([expected_variables[1]])
    for _ in range(step_count):
        *dense, rows = (tf.constant(rng.normal(size=shape), tf.float32) for shape in (*shapes[:2], (9, 101)))
        sparse = tf.IndexedSlices(rows, tf.constant(rng.integers(20, size=9) * 200), tf.constant(shapes[2]))
        apply_update(updater, [*dense, sparse])
        optimizer.apply([*dense, tf.convert_to_tensor(sparse)], expected_variables)
    updater.assign_variables()
    for actual, expected in zip(actual_variables, expected_variables, strict=True):
        assert_close(actual, expected, 2e-5)


def test_prepare_training_imports_no_framework(tmp_path):
    code = """
        import json
        from rnnbuild.spec import load_spec
        from rnnbuild.training.setup import prepare_training
        setup = prepare_training(load_spec(json.loads(sys.argv[1])))
        setup.findings
        print(*[name for name in ("keras", "llvmlite", "matplotlib", "optuna", "tensorflow") if name in sys.modules])
    """
    assert run_in_subprocess(code, json.dumps(synthetic_data.make_spec("gru", tmp_path)), without=()) == "\n"


def test_training_and_decoding_need_only_one_thread(tmp_path):
    spec = synthetic_data.make_spec("crf_tagger", tmp_path, epochs=1)
    code = """
        import json, faulthandler, tensorflow as tf, rnnbuild
        faulthandler.dump_traceback_later(100, exit=True)
        tf.config.threading.set_inter_op_parallelism_threads(1)
        tf.config.threading.set_intra_op_parallelism_threads(1)
        print(rnnbuild.fit(json.loads(sys.argv[1]), quiet=True).metrics["ended"])
    """
    assert run_in_subprocess(code, json.dumps(spec), without=()) == "epochs\n"


def test_repeated_embedding_rows_are_merged_before_clipping():
    rows = tf.IndexedSlices(tf.constant([[1.0], [1.0], [1.0], [4.0]]), tf.constant([0, 0, 0, 1]), tf.constant([2, 1]))
    assert run_optimizer([rows], optimizer="sgd")[0] == pytest.approx([-0.6, -0.8])


def test_optimizer_options_match_closed_forms():
    gradient = tf.constant([[0.3], [-0.4]])
    assert run_optimizer([gradient] * 2, optimizer="sgd")[0] == pytest.approx([-0.3 * 2.9, 0.4 * 2.9])
    assert run_optimizer([gradient], optimizer="adam")[0] == pytest.approx([-1, 1], rel=1e-3)
    assert run_optimizer([gradient], optimizer="rmsprop")[0] == pytest.approx([-(10**0.5), 10**0.5], rel=1e-3)
    assert run_optimizer([0 * gradient], initial_value=2.0, weight_decay=0.25)[0] == pytest.approx([1.5, 1.5])
    assert run_optimizer([gradient] * 2, schedule="cosine")[0] == pytest.approx([-1.5, 1.5], rel=1e-3)
    assert run_optimizer([gradient] * 2)[1] == pytest.approx([-1 - 10 / 11, 1 + 10 / 11], rel=1e-3)
    assert run_optimizer([gradient] * 2, average=False)[1] == pytest.approx([-2, 2], rel=1e-3)
    assert run_optimizer([np.inf * gradient])[0].tolist() == [0, 0]


def test_same_seed_reproduces_weights(tmp_path):
    data, model = (
        synthetic_data.write_texts(tmp_path),
        {"zoneout": 0.1, "recurrent_dropout": 0.1, "bidirectional": True},
    )
    first, repeated, other = (fit_model(data, model, epochs=2, seed=seed).model.get_weights() for seed in (3, 3, 4))
    assert all((a == b).all() for a, b in zip(first, repeated, strict=True)) and (first[0] != other[0]).any()
    assert len(list(Path("runs").iterdir())) == 3


def test_early_stopping_restores_best_weights(tmp_path):
    """The validation targets are inverted, so the validation error rises after the first few epochs."""
    data = synthetic_data.write_series(tmp_path, regress=True)
    flipped = re.sub(
        r":([\d.]+)$", lambda m: f":{1010 - float(m[1])}", Path(data["train"]).read_text(), flags=re.MULTILINE
    )
    run = fit_model(
        data | {"validation": synthetic_data.write_file("v.ts", flipped)},
        {"head": "regress"},
        epochs=50,
        patience=3,
        learning_rate=0.02,
    )
    metrics = run.metrics
    scores = [epoch["validation"]["scaled_mse"] for epoch in metrics["history"]]
    assert (metrics["ended"], len(scores)) == ("patience", metrics["best_epoch"] + 3)
    assert (
        rnnbuild.load().evaluate()["metrics"]["scaled_mse"] == pytest.approx(min(scores)) and min(scores) < scores[-1]
    )


def test_few_validation_groups_restrict_selection_to_late_epochs():
    """The held-out group has the opposite labels, so the first epoch scores best."""
    rows = (
        f"{subject},{(n // 20 % 2) ^ (subject == 'r')},{'ab'[n // 20 % 2]}\n" for subject in "pqr" for n in range(200)
    )
    data = {
        "train": synthetic_data.write_file("d.csv", "subject,v,y\n" + "".join(rows)),
        "group": "subject",
        "target": "y",
        "window": 4,
    }
    data["validation"] = {"groups": ["r"]}
    assert (
        fit_model(data, epochs=12).metrics["best_epoch"]
        >= 8
        > fit_model(data, epochs=12, min_epochs=1).metrics["best_epoch"]
    )


def test_non_finite_loss_reports_step_and_causes(tmp_path):
    model = {"cell": "rnn", "gates": {"activation": "relu"}}
    with pytest.raises(
        RnnbuildError, match=r"finite at step \d+\. Likely causes: `train.learning_rate`.*clipnorm.*ReLU"
    ):
        fit_model(
            synthetic_data.write_series(tmp_path), model, "run", learning_rate=1e9, clipnorm=None, optimizer="sgd"
        )
    assert [path.name for path in tmp_path.iterdir()] == ["series.ts"]


@pytest.mark.parametrize("stop_reason", ["diverged", "interrupted"])
def test_divergence_or_interrupt_saves_best_earlier_epoch(stop_reason, tmp_path, monkeypatch):
    train_epoch = Trainer.train_epoch

    def train_with_fault(trainer, epoch, get_stop_reason):
        if epoch == 3 and stop_reason == "interrupted":
            signal.raise_signal(signal.SIGINT)
        elif epoch == 3:
            trainer._updater.arrays[0, 0] = np.nan
        return train_epoch(trainer, epoch, get_stop_reason)

    monkeypatch.setattr(Trainer, "train_epoch", train_with_fault)
    if stop_reason == "diverged":
        with pytest.raises(RnnbuildError, match=r"at step 7\..*are in run"):
            fit_model(synthetic_data.write_series(tmp_path), out="run", epochs=5)
    else:
        fit_model(synthetic_data.write_series(tmp_path), out="run", epochs=5)
    run = rnnbuild.load("run")
    assert run.metrics["ended"] == stop_reason and all(np.isfinite(weight).all() for weight in run.model.get_weights())
    assert run.evaluate()["metrics"] == run.metrics["history"][run.metrics["best_epoch"] - 1]["validation"]


def test_max_minutes_stops_training(tmp_path):
    metrics = fit_model(synthetic_data.write_series(tmp_path), epochs=1000, max_minutes=1e-6).metrics
    assert (metrics["ended"], metrics["steps"]) == ("max_minutes", 1)


def test_variable_lengths_reuse_one_graph_and_kernel(monkeypatch):
    lines = [f"{','.join(['-1' if length % 2 else '0.5'] * length)}:{'ab'[length % 2]}" for length in range(1, 201)]
    data = {"train": synthetic_data.write_file("d.ts", "\n".join(["@classLabel true", "@data", *lines]))}
    setup = prepare_training(load_spec({"data": data, "model": {"units": 4}, "train": {"epochs": 2, "batch_size": 7}}))
    compilation_counts = []
    traces = []
    recur = Network.run_recurrent_layers

    def record_trace(*arguments, **options):
        traces.append(None)
        return recur(*arguments, **options)

    monkeypatch.setattr(Network, "run_recurrent_layers", record_trace)
    display = ProgressDisplay(quiet=True, epoch_callback=lambda _: compilation_counts.append(Kernel.compilation_count))
    initial_count = Kernel.compilation_count
    trainer = Trainer(KerasEngine(setup.build_network()), setup.spec.train, setup.dataset.splits, display)
    trainer.run()
    assert compilation_counts[0] == compilation_counts[1] <= initial_count + 2
    assert len(traces) == 2  # One for training and one for validation.
    operations = {operation.type for operation in trainer.step.traced.concrete.graph.get_operations()}
    assert "PyFuncStateless" in operations and not any("While" in operation for operation in operations)


def test_constant_column_is_ignored_in_prediction(capsys):
    synthetic_data.write_file(
        "d.csv", "v,fixed,y\n" + "".join(f"{n // 20 % 2 + n % 3 / 9},7,{'ab'[n // 20 % 2]}\n" for n in range(200))
    )
    run = rnnbuild.fit({"data": {"train": "d.csv", "target": "y", "window": 5}, "train": {"epochs": 10}})
    assert "'fixed' is constant" in capsys.readouterr().err
    original, changed = run.predict([[[1.0, 7]] * 5, [[1.0, 9000]] * 5])
    assert original == changed and original["label"] == "b"


@pytest.mark.parametrize(("weights", "expected_probability"), [(None, 0.2), ("balanced", 0.5), ({"rare": 16}, 0.8)])
def test_class_weights_set_prior_probability(weights, expected_probability):
    data = {"train": synthetic_data.write_file("d.txt", ("rare x\n" + "common x\n" * 4) * 20), "validation": 0}
    run = fit_model(
        data, {"dropout": 0, "token_dropout": 0}, class_weight=weights, epochs=100, batch_size=100, learning_rate=0.01
    )
    assert run.predict(["x"])[0]["probabilities"]["rare"] == pytest.approx(expected_probability, abs=0.02)


@pytest.mark.parametrize("trainable", [True, False])
def test_pretrained_vectors_initialize_embedding(trainable, tmp_path):
    vectors = synthetic_data.write_file("vectors.txt", "3 2\nGood 9 9\ngood 0.5 -1\nunused 1 2\n")
    run = fit_model(
        synthetic_data.write_texts(tmp_path), {"embedding": {"vectors": vectors, "trainable": trainable}}, epochs=1
    )
    row = run.model.tokens.embedding.numpy()[run.model.config.encoding.tokenizer.vocabulary.index("good")]
    assert_close(row, [0.5, -1], 0.05)
    assert (row.tolist() == [0.5, -1]) != trainable


def test_stored_spec_includes_defaults_and_reproduces_weights(tmp_path):
    run = fit_model(synthetic_data.write_series(tmp_path), out="first", epochs=2)
    stored = yaml.safe_load(Path("first/spec.yaml").read_text())
    assert (
        stored["model"]["gates"]["reset"] == "after"
        and stored["train"]["clipnorm"] == 1
        and stored["train"]["learning_rate"]
    )
    retrained = rnnbuild.fit("first/spec.yaml", "second", quiet=True)
    assert all((a == b).all() for a, b in zip(run.model.get_weights(), retrained.model.get_weights(), strict=True))
    assert json.loads(Path("second/run.json").read_text())["format"] == 2


def test_run_in_empty_directory_loads_after_scoring_failure(tmp_path, monkeypatch):
    data = {"train": synthetic_data.write_file(tmp_path / "two.txt", "a x\nb y\n")}
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(KerasEngine, "evaluate", lambda *_: 1 / 0)
        fit_model(data, out=".", epochs=1)
    assert len(list(Path().glob("[!.]*"))) == 5 and len(rnnbuild.load(".").predict(["x"])) == 1
    # The stored spec records that the data was too small for a validation split.
    assert rnnbuild.fit("spec.yaml", tmp_path / "again", quiet=True).spec.data.validation == 0


def test_adversarial_perturbations_increase_training_loss(tmp_path):
    data = synthetic_data.write_series(tmp_path)
    clean_loss, perturbed_loss = (
        fit_model(data, epochs=3, adversarial=size).metrics["history"][-1]["loss"] for size in (0, 0.5)
    )
    assert perturbed_loss > 1.1 * clean_loss


def test_run_is_saved_if_data_is_deleted_during_training(tmp_path, monkeypatch):
    data, train_epoch = synthetic_data.write_series(tmp_path), Trainer.train_epoch
    monkeypatch.setattr(
        Trainer, "train_epoch", lambda *arguments: Path(data["train"]).unlink() or train_epoch(*arguments)
    )
    run = fit_model(data, epochs=1)
    synthetic_data.write_series(tmp_path)
    assert run.evaluate()["metrics"] == run.metrics["scores"]["validation"]["metrics"]
