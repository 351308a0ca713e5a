"""The YAML spec, parsed into validated options."""

from rnnbuild.spec.loader import SpecSource, load_spec
from rnnbuild.spec.spec import Spec

__all__ = ["Spec", "SpecSource", "load_spec"]
