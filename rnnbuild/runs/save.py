"""Writes the run directory after training."""

import time
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path

from rnnbuild.errors import RnnbuildError, logger
from rnnbuild.inference.keras_engine import KerasEngine
from rnnbuild.layers import Network
from rnnbuild.runs import storage
from rnnbuild.runs.checksums import compute_checksum
from rnnbuild.runs.destination import Destination
from rnnbuild.runs.report.page import render_report
from rnnbuild.runs.run import Run
from rnnbuild.runs.sample import save_sample
from rnnbuild.runs.snapshots import SpecFile
from rnnbuild.spec import Spec
from rnnbuild.spec.document import format_document
from rnnbuild.spec.files import format_path
from rnnbuild.spec.paths import make_absolute
from rnnbuild.training.setup import TrainingSetup
from rnnbuild.training.trainer import TrainingResult
from rnnbuild.utils.atomic_write import replace_file, write_json
from rnnbuild.utils.signals import defer_interrupts


def save_run(
    setup: TrainingSetup,
    engine: KerasEngine,
    result: TrainingResult,
    spec_file: SpecFile | None,
    destination: Destination,
) -> Run:
    """Return the run that contains the trained model. Scoring can be long, so the model is saved before it starts."""
    existing_run = destination.existing_run
    if existing_run and result.ended == "interrupted" and result.steps < existing_run.metrics["steps"]:
        return existing_run
    write_files = partial(_write_model, setup, engine.network, result, spec_file, make_absolute(destination.path))
    with defer_interrupts():
        path = destination.publish_run(write_files) if result.best_epoch else None
    if result.ended == "diverged" or not path:
        destination.checkpoint.path.unlink(missing_ok=True)
        saved = f" The best weights before that, of epoch {result.best_epoch}, are in {path}." if path else ""
        raise RnnbuildError(_describe_divergence(result.steps, setup.spec) + saved)
    if existing_run and (path / storage.EXPORT).exists():
        logger.warning("%s contains the model that was interrupted. Export again.", path / storage.EXPORT)
    return Run(path, engine)


def score_run(setup: TrainingSetup, run: Run, destination: Destination) -> None:
    """Add the scores and the report, unless the run has them, and remove the checkpoint of a finished run."""
    metrics = run.metrics
    result = TrainingResult(**{field.name: metrics[field.name] for field in fields(TrainingResult)})
    try:
        if "scores" not in metrics or not (run.path / storage.REPORT).exists():
            _write_scores(setup, run.load_keras_engine(), result, run.path)
    except BaseException:
        logger.warning("The model is saved in %s, without its scores and report.", run.path)
        raise
    if result.ended != "interrupted":
        destination.checkpoint.path.unlink(missing_ok=True)


def _write_model(
    setup: TrainingSetup,
    network: Network,
    result: TrainingResult,
    spec_file: SpecFile | None,
    run_directory: Path,
    path: Path,
) -> None:
    """Write all that predicting and exporting need into `path`, which will become `run_directory`."""
    network.save(path / storage.MODEL)
    (path / storage.SPEC).write_text(format_document(setup.spec.dump_resolved(), run_directory), "utf-8")
    save_sample(network.head, setup.dataset.splits, path / storage.SAMPLE)
    write_json(path / storage.METRICS, asdict(result))
    storage.Manifest(
        format=storage.FORMAT_VERSION,
        finished=time.time(),
        ended=result.ended,
        spec_file=str(spec_file.path) if spec_file else None,
        data_digest=setup.get_data_digest("train"),
        directory=str(run_directory),
        fingerprint=setup.compute_fingerprint(),
        snapshot=spec_file.snapshot if spec_file else None,
        checksums={name: compute_checksum(path / name) for name in (storage.MODEL, storage.SPEC, storage.SAMPLE)},
    ).write_file(path)


def _write_scores(setup: TrainingSetup, engine: KerasEngine, result: TrainingResult, path: Path) -> None:
    head, splits = engine.head, setup.dataset.splits
    held_out: list[str] = [split for split in ("validation", "test") if split in splits]
    scores = {}
    for split in held_out or ["train"]:
        examples = splits[split]
        predictions = engine.predict(examples).predictions
        baseline_metrics = head.compute_metrics(head.predict_baseline(splits["train"], examples), examples)
        scores[split] = engine.evaluate(examples, predictions) | {"baseline": baseline_metrics}
    metrics = {"scores": scores, "baseline": head.baseline_name, "findings": setup.findings} | asdict(result)
    (path / storage.REPORT).unlink(missing_ok=True)  # That of a run which was interrupted.
    with replace_file(path / storage.METRICS) as file:
        write_json(file, metrics)
    with replace_file(path / storage.REPORT) as file:
        page = render_report(format_path(path.resolve().name), setup.spec, engine, metrics, examples, predictions)
        file.write_text(page, "utf-8", "backslashreplace")


def _describe_divergence(step: int, spec: Spec) -> str:
    causes = [f"`train.learning_rate` ({spec.train.learning_rate:g}) is too high"]
    if spec.train.clipnorm is None:
        causes.append("`train.clipnorm` is off")
    if getattr(spec.model.gates, "activation", None) == "relu":
        causes.append("a ReLU state has no bound, which tanh or `layer_norm` would give it")
    if ".py:" in spec.model.cell:
        causes.append("the cell's state grows without bound, or the cell divides by zero")
    if not spec.reads_text:
        causes.append("some input values are extreme")
    return f"The loss or its gradient stopped being finite at step {step}. Likely causes: {'; '.join(causes)}."
