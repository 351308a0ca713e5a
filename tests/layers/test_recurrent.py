"""`Recurrent` as a layer in a user's Keras model."""

import gc
from functools import partial
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.layers import GRU, LSTM, Bidirectional, SimpleRNN

from rnnbuild import RnnbuildError
from rnnbuild.kernels.kernel import Kernel
from rnnbuild.layers import Recurrent
from rnnbuild.layers.backends import fused
from rnnbuild.layers.context import Backend, select_backend
from tests.support.assertions import assert_close, perturb_weights, run_in_subprocess
from tests.support.custom_cells import minimal_gated

INPUTS = tf.constant(np.random.default_rng(0).normal(size=(5, 6, 4)), tf.float32)
# Unpadded, padded on the right, padded on the left, with holes, and empty.
MASK = (
    tf.constant([[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 1, 0], [0] * 6], tf.int32) > 0
)

KERAS_LAYERS = {
    "rnn": lambda **options: SimpleRNN(7, **options),
    "relu": lambda **options: SimpleRNN(7, activation="relu", use_bias=False, **options),
    "gru": lambda **options: GRU(7, **options),
    "gru_before": lambda **options: GRU(7, reset_after=False, **options),
    "lstm": lambda **options: LSTM(7, **options),
    "backwards": lambda **options: LSTM(7, go_backwards=True, **options),
    "bidirectional_lstm": lambda **options: Bidirectional(LSTM(7, **options)),
    "bidirectional_gru": lambda **options: Bidirectional(GRU(7, **options)),
}


def build_layer(layer):
    layer.build(INPUTS.shape)
    return perturb_weights(layer)


def count_python_ops(function):
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    return sum("PyFunc" in node.op for node in nodes)


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize("name", KERAS_LAYERS)
@pytest.mark.parametrize("sequences", [True, False])
def test_from_keras_matches_outputs_states_and_gradients(name, sequences):
    reference = build_layer(KERAS_LAYERS[name](return_sequences=sequences, return_state=True))
    converted = Recurrent.from_keras(reference)
    states = [tf.cos(state) for state in reference(INPUTS)[1:]]
    for options in ({}, {"mask": MASK}, {"mask": MASK, "initial_state": states}):
        results = []
        for layer in (converted, reference):
            with tf.GradientTape() as tape:
                tape.watch(INPUTS)
                outputs = layer(INPUTS, **options)
                loss = sum(tf.reduce_sum(tf.sin(output + 1)) for output in outputs)
            results.append([*outputs, *tape.gradient(loss, [INPUTS, layer.trainable_weights[0]])])
        for actual, expected in zip(*results, strict=True):
            assert_close(actual, expected, 1e-5)


def test_lstm_weight_order_matches_keras():
    layer, reference = build_layer(Recurrent("lstm", 7)), build_layer(LSTM(7))
    reference.set_weights(layer.get_weights())
    assert_close(reference(INPUTS), layer(INPUTS), 1e-5)


def test_weights_of_the_other_gru_variant_are_rejected():
    after, before = build_layer(Recurrent("gru", 7)), build_layer(Recurrent("gru", 7, {"reset": "before"}))
    with pytest.raises(RnnbuildError, match="reset 'before', but this layer has 'after'"):
        after.take_weights(build_layer(GRU(7, reset_after=False)))
    with pytest.raises(RnnbuildError, match="reset 'after', but this layer has 'before'"):
        before.take_weights(build_layer(GRU(7)))
    with pytest.raises(RnnbuildError, match=r"recurrent_kernel \(7, 14\).*reset.*before"):
        before.set_weights(after.get_weights())


@pytest.mark.parametrize(
    ("create_layer", "message"),
    [
        (lambda: build_layer(LSTM(3, activation="relu")), "activation must be 'tanh'"),
        (lambda: build_layer(GRU(3, kernel_constraint="non_neg")), "kernel_constraint"),
        (lambda: build_layer(Bidirectional(LSTM(3), merge_mode="sum")), "merge_mode"),
        (lambda: build_layer(Bidirectional(LSTM(3), backward_layer=GRU(3, go_backwards=True))), "directions differ in"),
        (
            lambda: build_layer(Bidirectional(LSTM(3, go_backwards=True), backward_layer=LSTM(3))),
            "only its backward layer",
        ),
        (lambda: build_layer(keras.layers.Dense(3)), "but got Dense"),
        (lambda: LSTM(3), "no weights yet"),
        (lambda: keras.layers.GRU(4, bias_regularizer="l2"), "bias_regularizer would"),
    ],
)
def test_from_keras_rejects_unsupported_layers(create_layer, message):
    with pytest.raises(RnnbuildError, match=message):
        Recurrent.from_keras(create_layer())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("lsmt", 4), "Did you mean 'lstm'"),
        (("gru", 4, {"peephole": True}), "no option 'peephole'"),
        (("gru", 0), "units"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(RnnbuildError, match=message):
        Recurrent(*arguments)


def build_functional_model():
    """Return a model with an embedding's mask, an initial state, a custom cell and a layer that is called twice."""
    ids = keras.Input((None,), dtype="int32")
    steps = keras.layers.Embedding(9, 6, mask_zero=True)(ids)
    shared_layer = Recurrent("lstm", 6, {"peephole": True}, return_sequences=True, return_state=True, dropout=0.1)
    steps, *states = shared_layer(steps)
    steps, *_ = shared_layer(steps, initial_state=states)
    return keras.Model(ids, keras.layers.Dense(2)(Recurrent(minimal_gated, 5, bidirectional=True)(steps)))


@pytest.mark.parametrize("jit", [False, True])
def test_keras_fit_save_and_export(jit):
    keras.utils.set_random_seed(0)
    ids = np.random.default_rng(0).integers(1, 9, (128, 5), dtype=np.int32)
    model, loss = build_functional_model(), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.03), loss, metrics=["accuracy"], jit_compile=jit)
    assert model.fit(ids, ids[:, 0] % 2, epochs=12, verbose=0).history["accuracy"][-1] > 0.95
    expected = model.predict(ids, verbose=0)
    assert_close(model(np.pad(ids, ((0, 0), (0, 4)))), expected, 1e-5)
    model.save("model.keras")
    assert_close(keras.models.load_model("model.keras")(ids), expected, 1e-5)
    if not jit:
        model.export("exported", verbose=False)
        assert b"PyFunc" not in Path("exported/saved_model.pb").read_bytes()
        np.save("ids.npy", ids)
        run_in_subprocess("""
            import numpy as np, tensorflow as tf
            model = tf.saved_model.load("exported")
            np.save("outputs.npy", model.serve(np.load("ids.npy")))
        """)
        assert_close(np.load("outputs.npy"), expected, 1e-5)


def test_shared_layer_accumulates_the_gradients_of_both_calls():
    layer, unfused = (
        build_layer(Recurrent("gru", 4, return_sequences=True)),
        build_layer(Recurrent("gru", 4, return_sequences=True, fused=False)),
    )
    unfused.set_weights(layer.get_weights())

    def compute_gradients(layer):
        with tf.GradientTape(persistent=True) as tape:
            loss = tf.reduce_sum(layer(layer(INPUTS)) ** 2)
        return tape.gradient(loss, layer.weights) + tape.gradient(loss, layer.weights)

    for actual, expected in zip(tf.function(compute_gradients)(layer), compute_gradients(unfused), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("persistent", [False, True])
def test_traced_function_is_differentiable_after_tracing(persistent):
    layer, results = build_layer(Recurrent("lstm", 5)), []
    for function in (layer, tf.function(layer)):
        with tf.GradientTape(persistent=persistent) as tape:
            tape.watch(INPUTS)
            outputs = function(INPUTS)
        results.append(tape.gradient(outputs, [INPUTS, *layer.weights]))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-6)


def test_second_derivatives_raise_an_error():
    def compute_penalty_gradient(layer):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(INPUTS)
                outputs = layer(INPUTS)
            penalty = tf.reduce_sum(inner.gradient(outputs, INPUTS) ** 2)
        return outer.gradient(penalty, layer.weights[0])

    with pytest.raises(NotImplementedError, match="fused=False"):
        compute_penalty_gradient(build_layer(Recurrent("gru", 3)))
    assert np.abs(compute_penalty_gradient(build_layer(Recurrent("gru", 3, fused=False)))).max() > 0


@pytest.mark.parametrize(
    "options", [{"recurrent_dropout": 0.2}, {"gates": {"peephole": True}}, {"gates": {"layer_norm": True}}]
)
def test_options_use_fused_kernels_and_new_shapes_do_not_recompile(options):
    layer = build_layer(Recurrent("lstm", 6, **options))

    @tf.function(input_signature=[tf.TensorSpec((None, None, 4))])
    def run_step(inputs):
        with tf.GradientTape() as tape:
            outputs = layer(inputs, training=True)
        return tape.gradient(outputs, layer.trainable_weights)

    run_step(INPUTS)
    compilation_count = Kernel.compilation_count
    for length in range(1, 40):
        run_step(tf.ones((1 + length % 7, length, 4)))
    assert Kernel.compilation_count == compilation_count
    concrete = run_step.get_concrete_function()
    assert count_python_ops(concrete) and "While" not in str(concrete.graph.as_graph_def())
    gc.collect()
    run_step(INPUTS)
    assert len(fused._tapes) <= 3  # A tape is released at the end of its step.


def test_backend_selection_depends_on_the_execution_context():
    backends = []

    def record_backend(inputs):
        backends.append(select_backend([inputs]))
        return inputs

    record_backend(INPUTS)
    tf.function(record_backend)(INPUTS)
    assert backends == [Backend.FUSED] * 2
    tf.function(record_backend, jit_compile=True)(INPUTS)
    tf.function(record_backend).get_concrete_function(INPUTS)
    module = tf.Module()
    module.record_backend = tf.function(record_backend, [tf.TensorSpec(INPUTS.shape)])
    tf.saved_model.save(module, "saved")
    with tf.device("GPU:0"):
        record_backend(INPUTS)
    assert backends[2:] == [Backend.PORTABLE] * 4


def test_fused_kernels_are_never_saved():
    module, layer = tf.Module(), build_layer(Recurrent("gru", 3))
    module.weights = [weight.value for weight in layer.weights]
    module.run = tf.function(lambda inputs: layer(inputs), [tf.TensorSpec(INPUTS.shape)])
    module.run(INPUTS)
    tf.saved_model.save(module, "retraced")
    assert b"PyFunc" not in Path("retraced/saved_model.pb").read_bytes()
    with pytest.raises(ValueError, match="fused kernels"):
        tf.saved_model.save(module, "broken", module.run.get_concrete_function())


@pytest.mark.parametrize("dtype", ["float64", "mixed_float16"])
def test_other_precisions_use_tensorflow_ops(dtype):
    exact, other = (
        build_layer(Recurrent("gru", 5, {"layer_norm": True})),
        build_layer(Recurrent("gru", 5, {"layer_norm": True}, dtype=dtype)),
    )
    other.set_weights(exact.get_weights())
    assert_close(other(INPUTS, mask=MASK), exact(INPUTS, mask=MASK), 2e-2)


def test_from_config_rejects_a_python_file_as_the_cell():
    Path("cell.py").write_text("open('ran', 'w')\n")
    with pytest.raises(RnnbuildError, match="built-in cell or equations"):
        Recurrent.from_config(Recurrent("gru", 3).get_config() | {"cell": "cell.py:cell"})
    assert not Path("ran").exists()


def compute_forward_derivative(function, inputs):
    with tf.autodiff.ForwardAccumulator(inputs, tf.ones_like(inputs)) as accumulator:
        outputs = function(inputs)
    return accumulator.jvp(outputs)


def compute_weight_gradient(function, weight, scale):
    """Return the gradient of `weight`. Only the backward pass reads `scale`."""
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(function(INPUTS) * scale)
    return tape.gradient(loss, weight.value)


@pytest.mark.parametrize(
    ("source", "traced"), [("inputs", False), ("state", False), ("state", True), ("gradient", False)]
)
def test_forward_derivatives_match_finite_differences(source, traced):
    layer, state = build_layer(Recurrent("gru", 3)), tf.ones((5, 3))
    function, point = {
        "inputs": (layer, INPUTS),
        "state": (lambda state: layer(INPUTS, initial_state=[state]), state),
        "gradient": (partial(compute_weight_gradient, layer, layer.weights[0]), state),
    }[source]
    derivative = partial(compute_forward_derivative, function)
    if traced:
        derivative = tf.function(derivative)
    assert_close(derivative(point), (function(point + 0.01) - function(point - 0.01)) / 0.02, 2e-3)


def test_forward_derivatives_raise_an_error_after_kernel_selection():
    layer, upstream = build_layer(Recurrent("gru", 3)), tf.ones((5, 3))
    traced = tf.function(layer)
    gradient = partial(compute_weight_gradient, traced, layer.weights[0])
    gradient(upstream)  # Traces the forward and backward passes.
    for function, point in ((traced, INPUTS), (gradient, upstream), (tf.function(gradient), upstream)):
        with pytest.raises((NotImplementedError, tf.errors.OpError), match="fused=False"):
            compute_forward_derivative(function, point)
    with tf.GradientTape() as tape:
        outputs = layer(INPUTS)
    with pytest.raises(NotImplementedError, match="fused=False"):
        compute_forward_derivative(lambda upstream: tape.gradient(outputs, layer.weights[0].value, upstream), upstream)


@pytest.mark.parametrize("name", ["lstm", "bidirectional_gru"])
@pytest.mark.parametrize("dtype", ["float64", "mixed_float16"])
def test_from_keras_preserves_the_dtype_policy(name, dtype):
    reference = build_layer(KERAS_LAYERS[name](dtype=dtype))
    converted = Recurrent.from_keras(reference)
    assert converted.dtype_policy.name == dtype
    if (name, dtype) == ("lstm", "float64"):
        assert_close(converted(INPUTS), reference(INPUTS), 1e-12)


def test_take_weights_builds_the_layer():
    reference, layer = build_layer(GRU(7)), Recurrent("gru", 7)
    with pytest.raises(RnnbuildError, match="Build or call it first"):
        layer.set_weights(reference.get_weights())
    layer.take_weights(reference)
    assert_close(layer(INPUTS), reference(INPUTS), 1e-5)
    (narrow := GRU(7)).build((None, None, 2))
    with pytest.raises(RnnbuildError, match=r"different cell or input width\.$"):
        layer.take_weights(narrow)


@pytest.mark.parametrize("fused", [True, False])
def test_mask_accepts_a_last_axis_of_size_one(fused):
    layer = build_layer(Recurrent("lstm", 3, return_sequences=True, fused=fused))
    assert_close(layer(INPUTS, mask=MASK[:, :, None]), layer(INPUTS, mask=MASK), 0)
    for invalid_mask in (MASK[:, 1:], MASK[:1], MASK[0], INPUTS > 0):
        with pytest.raises(RnnbuildError, match=r"A mask must be \[batch, steps\], here \(5, 6\)"):
            layer(INPUTS, mask=invalid_mask)


@pytest.mark.parametrize("sequences", [True, False])
def test_keras_bidirectional_wraps_the_layer(sequences):
    options = {"return_sequences": sequences, "return_state": True}
    reference, layer = (
        build_layer(Bidirectional(inner)) for inner in (LSTM(7, **options), Recurrent("lstm", 7, **options))
    )
    layer.set_weights(reference.get_weights())
    inputs, mask = keras.Input((None, 4)), keras.Input((None,), dtype="bool")
    keras.Model([inputs, mask], layer(inputs, mask=mask)).save("model.keras")
    loaded = keras.models.load_model("model.keras")
    for actual, expected in zip(loaded([INPUTS, MASK]), reference(INPUTS, mask=MASK), strict=True):
        assert_close(actual, expected, 1e-5)
    with pytest.raises(RnnbuildError, match="bidirectional=True"):
        Bidirectional(Recurrent(minimal_gated, 3))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("masked", [True, False])
def test_empty_sequence_returns_no_outputs_and_the_initial_state(fused, masked):
    layer = build_layer(Recurrent("gru", 3, return_sequences=True, return_state=True, fused=fused))

    def run_layer(inputs):
        with tf.GradientTape() as tape:
            outputs, state = layer(inputs, [tf.ones((5, 3))], mask=inputs[:, :, 0] > 0 if masked else None)
        return outputs, state, tape.gradient(outputs, layer.weights[0].value, unconnected_gradients="zero")

    for function in (run_layer, tf.function(run_layer, [tf.TensorSpec((None, None, 4))])):
        outputs, state, gradient = function(INPUTS[:, :0])
        assert outputs.shape == (5, 0, 3) and np.all(state == 1) and not np.any(gradient)
