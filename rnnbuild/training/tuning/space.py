"""The search space. A trial is the user's spec with overrides, as `--set` would apply them."""

import json
from typing import Any

from optuna import Trial

from rnnbuild.graph.cells import CELLS
from rnnbuild.spec import Spec, schema
from rnnbuild.spec.task import TargetType
from rnnbuild.spec.tune import Range

GATE_CHOICES: dict[str, dict[str, list[Any]]] = {
    "gru": {"reset": ["after", "before", "none"]},
    "lstm": {"peephole": [False, True], "coupled": [False, True]},
}
SGD_LEARNING_RATE_FACTOR = 30


def suggest_settings(trial: Trial, spec: Spec) -> dict[str, Any]:
    """Return the overrides of `trial`, by dotted key: from the spec's `tune` section, or else the default space."""
    if not spec.tune:
        return _suggest_default_settings(trial, spec)
    settings = {}
    for key, domain in spec.tune.items():
        if not isinstance(domain, Range):
            # Optuna stores only scalar choices, and these may be lists or mappings.
            choice = trial.suggest_categorical(key, [json.dumps(value) for value in domain])
            settings[key] = json.loads(choice)
        elif _accepts_floats(key):
            settings[key] = _round_significant(trial.suggest_float(key, domain.min, domain.max, log=domain.log))
        else:
            settings[key] = trial.suggest_int(key, round(domain.min), round(domain.max), log=domain.log)
    return settings


def _suggest_default_settings(trial: Trial, spec: Spec) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if spec.model.cell in CELLS:  # A custom cell is never replaced.
        cell = trial.suggest_categorical("cell", ["gru", "lstm", "fastgrnn"])
        gate_choices = GATE_CHOICES.get(cell, {}) | {"layer_norm": [False, True]}
        settings["model.cell"] = cell
        settings["model.gates"] = {
            name: trial.suggest_categorical(name, choices) for name, choices in gate_choices.items()
        }
    depth = trial.suggest_int("depth", 1, 2)
    max_units = 384 if spec.task.target_type is TargetType.TOKEN else 192
    rate_factor = SGD_LEARNING_RATE_FACTOR if spec.train.optimizer == "sgd" else 1
    units = trial.suggest_int("units", 8, max_units, log=True)
    dropout = trial.suggest_float("dropout", 0, 0.5)
    learning_rate = rate_factor * trial.suggest_float("learning_rate", 5e-4, 3e-2, log=True)
    return settings | {
        "model.units": units,
        "model.depth": depth,
        "model.residual": spec.model.residual and depth > 1,
        "model.dropout": _round_significant(dropout),
        "train.learning_rate": _round_significant(learning_rate),
    }


def _accepts_floats(key: str) -> bool:
    alternatives = schema.get_alternatives_at(tuple(key.split(".")))
    return any(alternative.get("type") == "number" for alternative in alternatives)


def _round_significant(value: float) -> float:
    """Return `value` with three significant digits."""
    return float(f"{value:.3g}")
