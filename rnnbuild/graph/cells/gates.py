from rnnbuild.utils.options import Options, Width


class Gates(Options):
    """The options that every cell has."""

    bias: bool = True
    """Whether the gates have biases."""
    layer_norm: bool = False
    """Normalise each gate before its bias and activation."""
    rank: Width | None = None
    """Pass whatever the gates read through this many units first, which makes their weights low-rank."""
