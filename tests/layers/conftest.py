import pytest

from rnnbuild.spec import load_spec
from rnnbuild.training.setup import prepare_training
from tests.support import synthetic_data
from tests.support.assertions import perturb_weights


@pytest.fixture
def build_network(tmp_path):
    """Return a function from a catalog name or a spec to a network with perturbed weights and its training examples."""

    def build_from_spec(spec):
        setup = prepare_training(load_spec(synthetic_data.make_spec(spec, tmp_path) if isinstance(spec, str) else spec))
        return perturb_weights(setup.build_network()), setup.dataset.splits["train"]

    return build_from_spec
