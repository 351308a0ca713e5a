"""Scores an epoch on the validation split, consistently with the training objective."""

from rnnbuild.data.examples import Examples
from rnnbuild.inference.keras_engine import KerasEngine
from rnnbuild.model.heads.base import Metrics
from rnnbuild.model.heads.metrics import compute_error_metrics
from rnnbuild.spec.task import OutputAxis
from rnnbuild.spec.train import Train
from rnnbuild.training.weighting import compute_error_scales, compute_weighted_metrics


class Validator:
    def __init__(self, engine: KerasEngine, train: Train, training: Examples, validation: Examples) -> None:
        self._engine = engine
        self._train = train
        self._validation = validation
        self._error_scales = compute_error_scales(engine.network.config, validation, training)

    def score_epoch(self) -> tuple[Metrics, list[float]]:
        """Return the metrics, of which `tune` compares the first, and a sort key that is largest for the best epoch."""
        head, validation = self._engine.head, self._validation
        task = head.task
        predictions, loss = self._engine.predict(validation)
        metrics = head.compute_metrics(predictions, validation)
        score = metrics[task.primary_metric]
        if self._train.class_weight:
            score, weighted_loss = compute_weighted_metrics(self._train, head.encoding, predictions, validation)
            metrics = {"weighted_accuracy": score} | metrics
            loss = loss if weighted_loss is None else weighted_loss
        elif self._error_scales is not None:
            group_metrics, _ = compute_error_metrics(head.encoding.targets, predictions, validation, self._error_scales)
            score = group_metrics["scaled_mse"]
            metrics = {"group_scaled_mse": score} | metrics
        elif task.loss not in (None, "mse") and task.output_axis is not OutputAxis.HORIZON:
            # The squared error would select an early epoch, whose predictions are nearer the mean than the median.
            return metrics, [-loss, 0.0]
        # The loss breaks ties, which are common with few examples.
        return metrics, [score if task.higher_is_better else -score, -loss]
