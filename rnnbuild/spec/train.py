"""The `train` section."""

from typing import Annotated, Literal

from pydantic import Field

from rnnbuild.utils.options import Count, Options, Rate

Positive = Annotated[float, Field(gt=0)]


class Train(Options):
    """How the weights are fitted. The same spec, seed and machine give the same model."""

    epochs: Annotated[int, Field(ge=1, le=10**9)] | None = None
    """The maximum number of passes over the training data. By default, chosen from its size."""
    batch_size: Annotated[int, Field(ge=1, le=10**9)] | None = None
    """Examples in each step. By default 32, or 128 from 100,000 examples."""
    optimizer: Literal["adam", "adamw", "sgd", "rmsprop"] | None = None
    """By default `adamw` where weight decay helps the head, and otherwise `adam`. `sgd` has a momentum of 0.9."""
    learning_rate: Positive | None = None
    """The peak learning rate. By default, chosen for the optimiser and the head."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """`cosine` warms up briefly, then falls to zero over `epochs`."""
    weight_decay: Annotated[float, Field(ge=0)] | None = None
    """Each step shrinks the matrices by this times the learning rate. By default 0, except with `adamw`."""
    clipnorm: Positive | None = 1.0
    """The limit on the norm of all gradients together, which keeps their direction. `null` for none."""
    adversarial: Rate | None = None
    """Perturb inputs along the gradient of the loss, by this fraction of their norm.
    It reduces overfitting on small data sets, and nearly doubles the time of a step."""
    average: bool = True
    """Score and keep a moving average of the weights over about the last tenth of the steps so far."""
    patience: Count | None = None
    """Stop after this many epochs with no better validation score. By default a third of `epochs`, at least 3."""
    min_epochs: Count | None = None
    """Once this epoch is reached, no earlier one is selected. By default 1; or two thirds of `epochs`
    if validation is the windows of under five groups, on which an early epoch can score well by chance."""
    class_weight: Literal["balanced"] | dict[str, Positive] | None = None
    """Weights for the labels in the loss. `balanced` makes every label count the same in total.
    The epoch is then selected by `weighted_accuracy`, under the same weights."""
    max_minutes: Positive | None = None
    """Stop after this long, and keep the best weights so far."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Seeds the initial weights, the order of examples and the dropout. It does not change the splits."""
