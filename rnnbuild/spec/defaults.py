"""Defaults that depend on the head and the data. They were chosen on the benchmarks' validation splits."""

from dataclasses import dataclass, replace
from typing import Any

from rnnbuild.spec.heads import (
    ForecastOptions,
    LanguageOptions,
    PooledOptions,
    RegressOptions,
    TagOptions,
)
from rnnbuild.spec.spec import Spec
from rnnbuild.spec.task import OutputAxis, SplitPolicy, TargetType
from rnnbuild.utils.arrays import MAX_STEPS, round_up
from rnnbuild.utils.options import Options

SMALL_VOCABULARY = 1000  # About the size of a character vocabulary.
LARGE_VOCABULARY = 4000
MANY_TEXTS = 2000
FEW_GROUPS = 5
MAX_STEPS_MULTIPLE = 64
FREQUENT_TOKEN_COUNT = 60  # Mean occurrences per token. Above it, as in Chinese, overfitting is slower.
SERIES_STEPS = 32  # A long series is read in about this many patches.
EVENT_SERIES_STEPS = 128  # Each row of a patch has its own weights, so a brief event needs short patches.
MAX_MULTI_LABEL_UNITS = 256
DEFAULT_JITTER = 0.25
LEARNING_RATE_FACTORS = {"adam": 1.0, "adamw": 1.0, "rmsprop": 0.5, "sgd": 30.0}  # Learning rates, relative to Adam's.


@dataclass(frozen=True)
class ClassStatistics:
    """Statistics of the classes of a series."""

    tolerates_jitter: bool = False  # Every pair of classes stays separable under DEFAULT_JITTER.
    separable: bool = False  # Without jitter, a linear probe separates every pair almost perfectly.
    brief_events: bool = False  # Some class differs from another by peaks of a few steps.


@dataclass(frozen=True)
class SeriesStatistics:
    """Statistics of a forecast's targets."""

    magnitudes_differ: bool = False  # Some group varies far less than another, or than all groups together.
    median_is_biased: bool = False  # Forecasts of the median would not sum to the actual total.
    intermittent: bool = False  # Most series rest at a bound, and their last value says little about the next.


@dataclass(frozen=True)
class DataStatistics:
    """Statistics of the training split, except where a field says otherwise."""

    examples: int
    steps: int  # In all the examples together.
    longest: int  # The maximum example length in any split.
    vocabulary: int
    span_tags: bool
    vector_width: int | None
    validation_groups: int  # 0 if the data has none.
    binary_label_count: int  # 0 unless the targets are multi-label.
    amplifies_inputs: bool  # A small difference between columns predicts the target.
    classes: ClassStatistics
    series: SeriesStatistics


@dataclass(frozen=True)
class Recipe:
    units: int
    dropout: float
    learning_rate: float
    updates: int  # The number of training steps to aim for,
    epochs: tuple[int, int]  # within this range of epochs.
    batch_size: int = 32
    embedding: int = 128
    token_dropout: float = 0.0
    recurrent_dropout: float = 0.0
    weight_decay: float = 0.0
    jitter: float = 0.0


def _select_recipe(spec: Spec, statistics: DataStatistics) -> Recipe:
    if spec.task.target_type is TargetType.TOKEN:
        units = 128 if statistics.steps < 200_000 else 256
        if statistics.vocabulary <= SMALL_VOCABULARY:
            return Recipe(units * 3 // 2, 0.1, 6e-3, 5000, (3, 30), embedding=48, weight_decay=0.15)
        return Recipe(units, 0.2, 5e-3, 6000, (2, 15), embedding=units, weight_decay=0.15)
    if spec.task.output_axis is OutputAxis.HORIZON:
        return Recipe(128, 0.1, 1e-3, 2000, (3, 40))
    if not spec.reads_text:
        if statistics.classes.separable and not (
            statistics.classes.tolerates_jitter or statistics.classes.brief_events
        ):
            return Recipe(64, 0.0, 5e-3, 2500, (5, 100))  # The signal is clean but small, and any noise would hide it.
        jitter = DEFAULT_JITTER if statistics.classes.tolerates_jitter and not statistics.amplifies_inputs else 0.0
        return Recipe(64, 0.2, 5e-3, 2500, (5, 100), recurrent_dropout=0.1, weight_decay=0.1, jitter=jitter)
    if spec.task.predicts_each_step:
        return Recipe(128, 0.4, 8e-3, 2200, (3, 40), embedding=64, token_dropout=0.15)
    if statistics.steps > FREQUENT_TOKEN_COUNT * statistics.vocabulary and statistics.examples >= MANY_TEXTS:
        recipe = Recipe(96, 0.2, 6e-3, 900, (3, 30), token_dropout=0.05)
    else:
        recipe = Recipe(96, 0.4, 4e-3, 900, (3, 30), token_dropout=0.2)
    # Few examples have any one of several labels, so they need more and larger updates.
    return replace(recipe, learning_rate=8e-3, updates=1800) if statistics.binary_label_count else recipe


def apply_data_defaults(spec: Spec, record_count: int, median_run_length: int, uses_spaces: bool) -> Spec:
    """Return `spec` with the defaults of `data` resolved.

    `median_run_length` is the length of the contiguous run that contains the median training row. `uses_spaces` is
    whether the text's script separates words with spaces.
    """
    data, head = spec.data, spec.model.head
    defaults: dict[str, Any] = {"format": spec.format}
    if spec.reads_text:
        defaults |= {
            "lowercase": spec.task.target_type is not TargetType.TOKEN,
            "vocabulary": 4000 if data.tokens == "wordpiece" else 30_000,
        }
        # A word seen once only lets a classifier memorise that text.
        has_many_texts = isinstance(head, PooledOptions) and record_count >= MANY_TEXTS
        has_spaced_words = data.tokens == "spaces" or (data.tokens == "words" and uses_spaces)
        defaults["min_count"] = 2 if has_many_texts else 1
        defaults["spelling"] = spec.task.decoder is not None or (
            has_many_texts and has_spaced_words and not data.vocabulary
        )
        if spec.task.target_type is TargetType.TOKEN:
            defaults["window"] = 64 if data.tokens == "chars" else 32
    elif isinstance(head, ForecastOptions):
        window = max(2, min(max(8 * head.horizon, 32), 1024, (median_run_length - head.horizon) // 4))
        defaults |= {"window": window, "stride": 1}
    elif data.window:
        defaults["stride"] = data.window if spec.task.predicts_each_step else max(data.window // 2, 1)
    return spec.override(data=_select_unset(data, defaults))


def apply_model_defaults(spec: Spec, statistics: DataStatistics) -> Spec:
    """Return `spec` with the defaults of `model`, `train` and `edge` resolved."""
    recipe = _select_recipe(spec, statistics)
    model = _select_unset(spec.model, _get_model_defaults(spec, statistics, recipe))
    if spec.reads_text and spec.model.vectors.size is None:
        size = _get_embedding_size(spec, statistics, recipe)
        explicit = spec.model.vectors.model_dump(exclude_unset=True)
        model["embedding"] = explicit | {"size": size} if spec.model.vectors.vectors else size
    head = spec.model.head
    model["head"] = head.model_dump(exclude_unset=True) | _select_unset(head, _get_head_defaults(spec, statistics))
    train = _select_unset(spec.train, _get_train_defaults(spec, statistics, recipe))
    fixed_length = spec.data.max_length if spec.reads_text else spec.data.window
    max_steps = fixed_length or min(round_up(statistics.longest, MAX_STEPS_MULTIPLE), MAX_STEPS)
    return spec.override(model=model, train=train, edge=_select_unset(spec.edge, {"max_steps": max_steps}))


def _get_model_defaults(spec: Spec, statistics: DataStatistics, recipe: Recipe) -> dict[str, Any]:
    # Independent labels each need their own units, and dropout removes some of them.
    label_units = min(2 * statistics.binary_label_count, MAX_MULTI_LABEL_UNITS)
    defaults: dict[str, Any] = {
        "units": max(recipe.units, label_units, 2 * (spec.model.gates.rank or 0)),
        "depth": spec.model.layer_count,
        "dropout": recipe.dropout,
        "recurrent_dropout": recipe.recurrent_dropout,
    }
    if spec.reads_text:
        return defaults | {"token_dropout": recipe.token_dropout}
    if spec.task.output_axis is not OutputAxis.HORIZON:
        defaults["jitter"] = recipe.jitter
    if not spec.task.predicts_each_step:
        patch_count = EVENT_SERIES_STEPS if statistics.classes.brief_events else SERIES_STEPS
        defaults["patch"] = max(1, statistics.steps // statistics.examples // patch_count)
    return defaults


def _get_embedding_size(spec: Spec, statistics: DataStatistics, recipe: Recipe) -> int:
    if statistics.vector_width:
        return statistics.vector_width
    is_tied = spec.task.target_type is TargetType.TOKEN and statistics.vocabulary > SMALL_VOCABULARY
    if is_tied and spec.model.units:  # Equal widths need no projection before the tied output.
        return getattr(spec.model.gates, "projection", None) or spec.model.widths[-1]
    return recipe.embedding


def _get_head_defaults(spec: Spec, statistics: DataStatistics) -> dict[str, Any]:
    # A mean would dilute a signal that occurs in only a few steps.
    detects_events = spec.reads_text or statistics.binary_label_count or statistics.classes.brief_events
    match spec.model.head:
        case RegressOptions():
            return {"pool": "max" if detects_events else "last", "loss": "mse"}
        case PooledOptions():
            return {"pool": "max" if detects_events else "mean"}
        case ForecastOptions():
            has_history = spec.data.window != 1
            return {
                # The absolute error resists spikes, which gives better forecasts even in squared error.
                "loss": "mse" if statistics.series.median_is_biased else "mae",
                "relative": has_history and not statistics.series.intermittent,
                "scaling": "window" if has_history and statistics.series.magnitudes_differ else "global",
            }
        case TagOptions():
            return {"crf": statistics.span_tags and not spec.train.class_weight}
        case LanguageOptions():
            size = statistics.vocabulary
            return {"tied": size > SMALL_VOCABULARY, "sampled": size > LARGE_VOCABULARY}
    return {}


def _get_train_defaults(spec: Spec, statistics: DataStatistics, recipe: Recipe) -> dict[str, Any]:
    train = spec.train
    batch_size = train.batch_size or recipe.batch_size * (1 if statistics.examples < 100_000 else 4)
    min_epochs, max_epochs = recipe.epochs
    epochs = train.epochs or min(max(round(recipe.updates * batch_size / statistics.examples), min_epochs), max_epochs)
    optimizer = train.optimizer or ("adamw" if recipe.weight_decay else "adam")
    defaults = {
        "optimizer": optimizer,
        "batch_size": batch_size,
        "epochs": epochs,
        "learning_rate": recipe.learning_rate * LEARNING_RATE_FACTORS[optimizer],
        "weight_decay": (recipe.weight_decay or 0.01) if optimizer == "adamw" else 0.0,
    }
    if spec.data.validation:
        splits_by_group = spec.task.split_policy is not SplitPolicy.CHRONOLOGICAL
        is_noisy = splits_by_group and spec.data.window and 0 < statistics.validation_groups < FEW_GROUPS
        defaults |= {"patience": max(3, epochs // 3), "min_epochs": max(2 * epochs // 3, 1) if is_noisy else 1}
    return defaults


def _select_unset(options: Options, defaults: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in defaults.items() if getattr(options, name) is None}
