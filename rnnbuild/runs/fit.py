"""Trains a spec, from reading its data to a finished run."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from rnnbuild.compiler.budget import require_within_budget
from rnnbuild.runs.destination import Destination, require_unused_path
from rnnbuild.runs.out_of_memory import add_memory_advice
from rnnbuild.runs.run import Run
from rnnbuild.runs.snapshots import SpecFile
from rnnbuild.spec import Spec
from rnnbuild.spec.task import OutputAxis, TargetType
from rnnbuild.training.progress import ProgressDisplay
from rnnbuild.training.setup import TrainingSetup, prepare_training
from rnnbuild.training.tensorboard import open_tensorboard_log
from rnnbuild.utils.signals import defer_interrupts, handle_termination, terminate_immediately

if TYPE_CHECKING:
    from rnnbuild.training.distributed import Workers


@handle_termination()
def train_run(
    spec: Spec, spec_file: SpecFile | None, out: Path | None, quiet: bool, resume: bool, tensorboard: str | None
) -> Run | None:
    """Return the run, or None on a worker that is not the chief."""
    with open_tensorboard_log(tensorboard) if tensorboard else nullcontext() as log:
        resume = resume or bool(os.environ.get("TF_CONFIG"))
        out = Path(os.path.realpath(out)) if out and out.is_symlink() else out
        if out and not resume:
            require_unused_path(out)
        with add_memory_advice("It happened while reading the data, all of which is held in memory."):
            setup = prepare_training(spec)
        require_within_budget(setup.spec, setup.config)

        # Imported late, so that an error in the spec or the data is reported without waiting for TensorFlow.
        from rnnbuild.layers.context import use_cpu
        from rnnbuild.training.distributed import join_workers

        fingerprint = setup.compute_fingerprint()
        with terminate_immediately():  # This waits for every worker, and nothing has been written yet.
            workers = join_workers()
            workers.require_same_fingerprint(fingerprint)
        destination = (
            Destination(setup, spec_file.path if spec_file else None, out, resume) if workers.is_chief else None
        )
        with use_cpu():
            return _train_and_save(
                setup, spec_file, destination, workers, ProgressDisplay(quiet or not destination, log)
            )


def _train_and_save(
    setup: TrainingSetup,
    spec_file: SpecFile | None,
    destination: Destination | None,
    workers: Workers,
    display: ProgressDisplay,
) -> Run | None:
    from rnnbuild.inference.keras_engine import KerasEngine
    from rnnbuild.runs.save import save_run, score_run
    from rnnbuild.training.trainer import Trainer

    if workers.broadcast_flag(bool(destination and destination.is_trained)):
        if destination is None or destination.existing_run is None:
            return None
        score_run(setup, destination.existing_run, destination)  # Its scoring may have been interrupted.
        return destination.existing_run
    with add_memory_advice("It happened while allocating the weights. Lower `model.units` or the vocabulary."):
        engine = KerasEngine(setup.build_network())
        trainer = Trainer(engine, setup.spec.train, setup.dataset.splits, display, workers)
    if destination is None:
        trainer.run()
        return None

    checkpoint = destination.checkpoint
    display.print_summary(setup.dataset, setup.findings, engine.network.count_params())
    if destination.is_resuming:
        trainer.restore(checkpoint)
        display.console.print(f"Resuming from {checkpoint.path}")
    elif destination.resume_requested:
        display.console.print("There is no checkpoint for this spec and data, so training starts at epoch 1.")
    elif epochs := checkpoint.protect_existing():
        display.console.print(f"A checkpoint of this spec and data has {epochs} epochs. --resume would continue it.")
    with defer_interrupts():  # Without a gap between the last step and the save.
        with display, add_memory_advice(_get_training_memory_advice(setup.spec)):
            result = trainer.run(checkpoint)
        run = save_run(setup, engine, result, spec_file, destination)
    score_run(setup, run, destination)
    return run


def _get_training_memory_advice(spec: Spec) -> str:
    keys = ["train.batch_size", "model.units"]
    if spec.format != "conll":
        keys.append("data.max_length" if spec.reads_text and not spec.task.carries_state else "data.window")
    if spec.task.output_axis is OutputAxis.HORIZON:
        keys.append("model.head.horizon")
    if spec.task.target_type is TargetType.TOKEN:
        keys.append("data.vocabulary")
    return f"It happened in training, whose memory grows with {', '.join(f'`{key}`' for key in keys)}."
