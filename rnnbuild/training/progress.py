"""Prints training progress to standard error."""

from collections.abc import Callable
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from rnnbuild.data.dataset import Dataset


class ProgressDisplay:
    """Prints one line for each epoch, and a progress bar if standard error is a terminal."""

    def __init__(self, quiet: bool, epoch_callback: Callable[[dict[str, Any]], None] | None = None) -> None:
        """`epoch_callback` receives each epoch's record, even if `quiet`."""
        self._epoch_callback = epoch_callback
        self.console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, soft_wrap=True)
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TimeRemainingColumn(),
            console=self.console,
            transient=True,
            refresh_per_second=4,
            disable=quiet or not self.console.is_terminal,
        )
        self._task_id = self._bar.add_task("starting", total=None)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def print_summary(self, dataset: Dataset, findings: list[str], weight_count: int) -> None:
        sizes = ", ".join(f"{len(examples):,} {split}" for split, examples in dataset.splits.items())
        self.console.print(*findings, f"Examples: {sizes}. Weights: {weight_count:,}.", sep="\n")

    def report_step(self, step_count: int, total_steps: int, epoch: int, loss: float) -> None:
        if not self._bar.disable:
            description = f"epoch {epoch}, loss {loss:.3f}"
            self._bar.update(self._task_id, completed=step_count, total=total_steps, description=description)

    def report_epoch(self, record: dict[str, Any], epoch_count: int, is_best: bool) -> None:
        epoch = str(record["epoch"]).rjust(len(str(epoch_count)))
        line = f"epoch {epoch}/{epoch_count}  {record['seconds']:5.1f} s  loss {record['loss']:.4f}"
        if metrics := record.get("validation"):
            line += "  validation " + "  ".join(f"{name} {value:.4f}" for name, value in metrics.items())
            if is_best:
                line += "  *"
        self.console.print(line)
        if self._epoch_callback:
            self._epoch_callback(record)
