"""Export contexts whose networks have randomly perturbed weights instead of trained ones."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from rnnbuild.export.formats import tflite_runner
from rnnbuild.export.formats.base import ExportContext
from rnnbuild.export.formats.tflite import TfliteFormat
from rnnbuild.layers.outputs import compute_outputs
from rnnbuild.spec import load_spec
from rnnbuild.training.setup import prepare_training
from tests.support import synthetic_data
from tests.support.assertions import perturb_weights


def make_export_context(spec, quantize=False):
    setup = prepare_training(load_spec(spec))
    network = perturb_weights(setup.build_network(), size=0.1)
    sample = network.head.select_sample(setup.dataset.splits["train"], 24)
    return ExportContext(network, setup.spec.override(edge={"quantize": quantize}), sample, "model")


@cache
def get_catalog_context(name, quantize=False):
    with TemporaryDirectory() as directory:
        return make_export_context(synthetic_data.make_spec(name, directory), quantize)


def write_export(export_format):
    """Write the format's files in the working directory, and return the format."""
    for path in export_format.paths:
        Path(path).parent.mkdir(exist_ok=True)
    export_format.write(Path())
    return export_format


def get_trained_outputs(context, sequences):
    """Return the Keras network's output for each sequence."""
    return [compute_outputs(context.network, sequence[None], None).numpy()[0] for sequence in sequences]


def get_expected_outputs(context, sequences):
    """Return the trained outputs or, for a quantised context, those of its 8-bit weights in float arithmetic."""
    if not context.spec.edge.quantize:
        return get_trained_outputs(context, sequences)
    write_export(TfliteFormat(context))
    return [tflite_runner.Model("model.tflite").run(sequence) for sequence in sequences]
