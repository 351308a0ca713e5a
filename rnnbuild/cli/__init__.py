"""The command line: a module for each command, which wraps the Python API."""

import atexit
import gc
import io
import logging
import os
import sys
from typing import Any

import click

from rnnbuild.cli import check, evaluate, export, fit, init, predict, sample, schema, score, tune
from rnnbuild.errors import RnnbuildError, logger
from rnnbuild.inference import DEFER_JIT_VARIABLE
from rnnbuild.kernels.runtime.cores import count_usable_cores
from rnnbuild.runs.out_of_memory import is_out_of_memory
from rnnbuild.utils.tf_logging import filter_native_logs

FIRST_GC_THRESHOLD = 400_000  # Allocations. More than the imports of a command that needs no TensorFlow make.
COMMANDS = [
    init.init_spec,
    check.check_spec,
    fit.fit_spec,
    evaluate.evaluate_model,
    predict.predict_examples,
    sample.sample_text,
    score.score_lines,
    export.export_run,
    tune.tune_spec,
    schema.print_schema,
]


class CommandGroup(click.Group):
    def invoke(self, context: click.Context) -> Any:
        """Run a command, and report user errors and allocation failures without a traceback."""
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise  # Click exits silently when the reader, such as `head`, closes the pipe.
        except (RnnbuildError, OSError) as error:
            raise click.ClickException(str(error)) from None
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            # Only the stage that failed knows what would help, and it attaches that as a note.
            details = [*str(error).splitlines()[:1], *getattr(error, "__notes__", ())]
            raise click.ClickException("\n".join(["Out of memory.", *(line[:300] for line in details)])) from None

    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.commands)  # In the order of use.


@click.group(cls=CommandGroup, commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rnnbuild")
def cli() -> None:
    """Train a recurrent network from a YAML spec, and export it verified.

    RUN is a run directory, or a spec, which selects its newest matching run. The default is the newest under ./runs.
    MODEL is a run, or an exported .tflite file or SavedModel.
    """


def main() -> None:
    _reduce_gc_overhead()
    filter_native_logs()
    # The process runs only this command, so it is configured for the CPU regardless of the user's environment.
    os.environ.update(KERAS_BACKEND="tensorflow", CUDA_VISIBLE_DEVICES="-1")
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(count_usable_cores()))
    os.environ.setdefault(DEFER_JIT_VARIABLE, "1")
    # By default, idle BLAS threads spin for 2**26 cycles, on the cores that the kernels need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False  # absl adds a handler to the root logger.
    if isinstance(sys.stdout, io.TextIOWrapper) and "PYTHONIOENCODING" not in os.environ:
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    cli(prog_name="rnnbuild")


def _reduce_gc_overhead() -> None:
    """Skip garbage collection during imports and at exit, which would take a third of the time of a short command."""
    default_thresholds = gc.get_threshold()

    def restore_thresholds(phase: str, info: dict[str, int]) -> None:
        gc.set_threshold(*default_thresholds)
        gc.callbacks.remove(restore_thresholds)

    gc.callbacks.append(restore_thresholds)
    gc.set_threshold(FIRST_GC_THRESHOLD)
    atexit.register(gc.freeze)
