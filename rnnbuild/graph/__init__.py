"""A cell's equations as a small graph. A custom cell imports only these names."""

from rnnbuild.graph.equations import Equations
from rnnbuild.graph.nodes import Node, exp, mean, normalize, relu, sigmoid, sqrt, tanh
from rnnbuild.graph.tracing import Cell

__all__ = ["Cell", "Equations", "Node", "exp", "mean", "normalize", "relu", "sigmoid", "sqrt", "tanh"]
