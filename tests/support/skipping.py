"""Every skip goes through here, so that `RNNBUILD_SKIP_NOTHING` turns it into a failure."""

import os
from importlib.util import find_spec

import pytest


def skip_or_fail(reason):
    if os.environ.get("RNNBUILD_SKIP_NOTHING"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def require_module(name):
    if find_spec(name) is None:
        skip_or_fail(f"{name} is not installed")
