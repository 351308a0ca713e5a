"""The sentences that interpret a run's metrics and diagnostics."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rnnbuild.model.config import ModelConfig
from rnnbuild.runs.report.diagnostics import LayerDiagnostics
from rnnbuild.spec.task import OutputAxis

# Gradient norms, relative to that at the last step.
VANISHING_NORM = 0.01
EXPLODING_NORM = 100
OVERFITTING_LOSS_RATIO = 0.8  # Of the final training loss to that of the best epoch.
MAX_CLIPPED_FRACTION = 0.5
SATURATION_MARGIN = 0.02  # A gate's unit is saturated if it always stays this close to 0, or to 1.
MAX_SATURATED_FRACTION = 0.3
MIN_SATURATION_STEPS = 5


def describe_training(metrics: dict[str, Any], higher_is_better: bool) -> Iterator[str]:
    """Yield findings about `metrics`, which has the contents of `metrics.json`."""
    split, scores = next(iter(metrics["scores"].items()))
    name, score = next(iter(scores["metrics"].items()))
    baseline_score = scores["baseline"][name]
    is_better = score > baseline_score if higher_is_better else score < baseline_score
    comparison = "outperforms" if is_better else "does not outperform"
    yield (
        f"On the {split} split the model {comparison} the baseline ({metrics['baseline']}): "
        f"{name} is {score:.4g} against {baseline_score:.4g}."
    )

    history, best_epoch = metrics["history"], metrics["best_epoch"]
    if "validation" in history[0] and len(history) > 2:
        loss_kept_falling = history[-1]["loss"] < OVERFITTING_LOSS_RATIO * history[best_epoch - 1]["loss"]
        if best_epoch == len(history):
            yield "The last epoch was the best, so more epochs may help."
        elif 2 * best_epoch <= len(history) and loss_kept_falling:
            yield f"After epoch {best_epoch} only the training loss improved. More data or more dropout may help."

    clipped_fraction = np.mean([record["clipped"] for record in history])
    if clipped_fraction > MAX_CLIPPED_FRACTION:
        yield f"{clipped_fraction:.0%} of steps were clipped, so `train.clipnorm` set the norm of most gradients."


def describe_layer(
    layer_number: int, diagnostics: LayerDiagnostics, config: ModelConfig, median_steps: int
) -> Iterator[str]:
    """Yield findings about one recurrent layer. `median_steps` is the median sequence length, in recurrent steps."""
    decay = diagnostics.gradient_decay
    subject = f"In layer {layer_number}, gradients" if len(config.cells) > 1 else "Gradients"
    unit = "steps" if config.patch == 1 else f"steps of {config.patch} rows"
    length = f"windows have {median_steps} steps" if config.window else f"the median sequence has {median_steps} steps"
    exploding_distances = np.flatnonzero(decay > EXPLODING_NORM)
    vanishing_distances = np.flatnonzero(decay < VANISHING_NORM)
    if exploding_distances.size:
        yield f"{subject} grow {EXPLODING_NORM}-fold within {exploding_distances[0]} {unit}, so clipping is required."
    elif vanishing_distances.size:
        finding = f"{subject} vanish after about {vanishing_distances[0]} {unit}; {length}."
        if config.task.pool == "last" and 2 * vanishing_distances[0] < median_steps:
            finding += " Earlier steps contribute little to training."
            if config.task.output_axis is OutputAxis.SEQUENCE:
                finding += " Try `pool: mean`."
        yield finding
    elif len(decay) > 1:
        yield f"{subject} propagate across all {len(decay)} {unit} that were measured; {length}."

    for name, values in diagnostics.activations.items():
        is_saturated = (values.max(axis=0) < SATURATION_MARGIN) | (values.min(axis=0) > 1 - SATURATION_MARGIN)
        fraction = is_saturated.mean()
        if name.endswith(" gate") and len(values) >= MIN_SATURATION_STEPS and fraction > MAX_SATURATED_FRACTION:
            yield f"In layer {layer_number}, {fraction:.0%} of the units of the {name} stay saturated in the example."
