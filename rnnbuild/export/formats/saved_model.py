"""A SavedModel that accepts raw text or features, in the directory layout of TensorFlow Serving."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from rnnbuild.data.examples import Examples
from rnnbuild.data.text.tokenizer import UNKNOWN_ID
from rnnbuild.errors import RnnbuildError
from rnnbuild.export.formats.base import ExportFormat, LoadedExport, Outputs, Stepper
from rnnbuild.export.formats.saved_model_step import Signature, build_step_signature
from rnnbuild.export.formats.tf_tokenizer import TfTokenizer
from rnnbuild.export.formats.tflite_runner import DESCRIPTION
from rnnbuild.export.metadata import serialize_metadata
from rnnbuild.inference.keras_engine import get_input_spec
from rnnbuild.layers.context import Backend, use_backend, use_cpu
from rnnbuild.layers.outputs import compute_named_outputs
from rnnbuild.model.heads import Head
from rnnbuild.spec.task import TargetType
from rnnbuild.utils.atomic_write import alias_directory, compute_checksums, read_json, write_json

METADATA_PATH = Path("assets.extra", DESCRIPTION)  # TensorFlow reserves this directory for other tools.
CHECKSUMS_PATH = METADATA_PATH.with_name("sha256.json")


class SavedModelFormat(ExportFormat):
    @property
    def paths(self) -> list[str]:
        return ["saved_model/1"]

    def write(self, directory: Path) -> None:
        tokenizer, program = self.head.encoding.tokenizer, self.context.program
        module = tf.Module()
        module.weights = [weight.value for weight in self.network.weights]
        module.strings = TfTokenizer(tokenizer) if tokenizer else None
        signatures = self._build_text_signatures(module.strings) if tokenizer else self._build_series_signatures()
        if program.no_step_reason is None:
            signatures["step"] = build_step_signature(self.network, program, module)
        with use_backend(Backend.PORTABLE), alias_directory(directory) as alias:
            functions = {name: tf.function(*signature, autograph=False) for name, signature in signatures.items()}
            options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
            try:
                tf.saved_model.save(module, str(alias / self.paths[0]), functions, options)
            except tf.errors.OpError as error:  # TensorFlow's message ends with the operating system's.
                raise OSError(error.message.rpartition("; ")[2].partition(" [Op:")[0]) from error
        model_directory = directory / self.paths[0]
        (model_directory / METADATA_PATH).parent.mkdir()
        (model_directory / METADATA_PATH).write_text(serialize_metadata(self.context), "utf-8")
        write_json(model_directory / CHECKSUMS_PATH, compute_checksums(model_directory, model_directory))

    def load(self, directory: Path) -> LoadedExport:
        return open_saved_model(directory / self.paths[0], self.head)

    def _build_series_signatures(self) -> dict[str, Signature]:
        def serve_features(features: tf.Tensor) -> dict[str, tf.Tensor]:
            return compute_named_outputs(self.network, features, None)

        def serve_with_lengths(features: tf.Tensor, lengths: tf.Tensor) -> dict[str, tf.Tensor]:
            return compute_named_outputs(self.network, features, lengths)

        features_spec = get_input_spec(self.network, name="features")
        lengths_spec = tf.TensorSpec((None,), tf.int32, "lengths")
        return {
            "serving_default": Signature(serve_features, [features_spec]),
            "with_lengths": Signature(serve_with_lengths, [features_spec, lengths_spec]),
        }

    def _build_text_signatures(self, tokenizer: TfTokenizer) -> dict[str, Signature]:
        task = self.head.task

        def serve_tokens(tokens: tf.Tensor) -> dict[str, tf.Tensor]:
            # One more column of padding gives the loop a step even if every sentence is empty.
            ids = tf.pad(tokenizer.encode_tokens(tokens), [[0, 0], [0, 1]])
            return {name: values[:, :-1] for name, values in compute_named_outputs(self.network, ids, None).items()}

        def serve_text(text: tf.Tensor) -> dict[str, tf.Tensor]:
            ids = tokenizer.encode_texts(text, may_be_empty=task.target_type is TargetType.TOKEN)
            return compute_named_outputs(self.network, ids, None)

        if task.decoder:  # There is a label for each token, so the caller decides what the tokens are.
            return {"serving_default": Signature(serve_tokens, [tf.TensorSpec((None, None), tf.string, "tokens")])}
        return {"serving_default": Signature(serve_text, [tf.TensorSpec((None,), tf.string, "text")])}


def open_saved_model(path: Path, head: Head) -> LoadedExport:
    """Return the SavedModel at `path`, loaded on the CPU."""
    _verify_checksums(path)
    with use_cpu(), alias_directory(path) as alias:
        model = tf.saved_model.load(str(alias))
    tokenizer = head.encoding.tokenizer

    @_pin_to_cpu
    def run_batch(examples: Examples) -> list[Outputs]:
        inputs = _convert_examples(examples)
        signature = model.signatures["with_lengths" if "lengths" in inputs else "serving_default"]
        outputs = {name: tensor.numpy() for name, tensor in signature(**inputs).items()}
        return [{name: values[index] for name, values in outputs.items()} for index in range(len(examples))]

    def get_step_inputs(example: Examples) -> Any:
        if tokenizer is None or not (tokenizer.suffixes and example.texts):
            return example.inputs.flatten()
        text = example.texts[0]  # With affix features, an id cannot be converted back to its token.
        if not isinstance(text, str):
            return text
        return tokenizer.tokenize(text) or [tokenizer.vocabulary[UNKNOWN_ID]]

    @_pin_to_cpu
    def run_step(step_input: Any, state: tf.Tensor) -> tuple[Outputs, tf.Tensor]:
        if tokenizer and not isinstance(step_input, str):
            step_input = tokenizer.vocabulary[step_input]
        inputs = {"tokens" if tokenizer else "features": tf.constant([step_input]), "state": state}
        outputs = model.signatures["step"](**inputs)
        return {name: tensor.numpy()[0] for name, tensor in outputs.items() if name != "state"}, outputs["state"]

    @_pin_to_cpu
    def create_state() -> tf.Tensor:
        state_width = signatures["step"]["inputs"]["state"]["shape"][1]
        return tf.constant(np.zeros((1, state_width), np.float32))

    signatures = {
        name: {
            "inputs": _describe_tensors(function.structured_input_signature[1]),
            "outputs": _describe_tensors(function.structured_outputs),
        }
        for name, function in model.signatures.items()
    }
    stepper = Stepper(create_state, run_step, get_step_inputs) if "step" in signatures else None
    return LoadedExport({"signatures": signatures}, lambda example: run_batch(example)[0], run_batch, stepper)


def _convert_examples(examples: Examples) -> dict[str, tf.Tensor]:
    """Return the named input tensors of a signature for a batch."""
    texts = examples.texts
    if texts is None:
        inputs = {"features": tf.constant(examples.inputs.to_padded())}
        if len(examples) > 1:
            inputs["lengths"] = tf.constant(examples.inputs.lengths, tf.int32)
        return inputs
    if isinstance(texts[0], str):
        return {"text": tf.constant(texts)}
    max_length = max(map(len, texts))
    padded = [[*tokens, *[""] * (max_length - len(tokens))] for tokens in texts]
    return {"tokens": tf.constant(padded, tf.string)}


def _verify_checksums(path: Path) -> None:
    """TensorFlow checks the variables, but not the graph, whose constants include the scaling and the vocabulary."""
    if (path / CHECKSUMS_PATH).exists():  # Format 1 has none.
        actual = compute_checksums(path, path)
        for name, checksum in read_json(path / CHECKSUMS_PATH).items():
            if actual.get(name) != checksum:
                raise RnnbuildError(f"{path / name} is missing or corrupt: it does not match its checksum.")


def _pin_to_cpu[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Return a wrapper of `function` whose TensorFlow operations run on the CPU."""

    def call_on_cpu(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        with use_cpu():
            return function(*arguments, **keywords)

    return call_on_cpu


def _describe_tensors(specs: dict[str, tf.TensorSpec]) -> dict[str, Any]:
    return {name: {"type": spec.dtype.name, "shape": spec.shape.as_list()} for name, spec in specs.items()}
