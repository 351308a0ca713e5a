"""Inference on 100,000 examples, compared with built-in Keras layers: `python -m benchmarks.bulk DATA_DIRECTORY`.

Each workload runs from a file to its results, with the model loaded. Keras gets large batches of similar length.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import click
import keras
import numpy as np
import polars as pl
import tensorflow as tf

import rnnbuild
from benchmarks.baselines import build_keras_model
from benchmarks.timing import Table, time_interleaved
from rnnbuild.model.config import ModelConfig

EXAMPLES, TOKENS, BATCH = 100_000, 500, 512

# A name, the rnnbuild call, and a function that builds the Keras call with or without XLA.
Workload = tuple[str, Callable[[], Any], Callable[[bool], Callable[[], Any]]]


def train_briefly(work_directory: Path, data: dict[str, Any], model: dict[str, Any]) -> Any:
    spec = {"data": data | {"validation": 0.01}, "model": model, "train": {"max_minutes": 1e-6}}
    return rnnbuild.load(rnnbuild.fit(spec, tempfile.mkdtemp(dir=work_directory), quiet=True).path)


def get_config(run: Any) -> ModelConfig:
    """Return the run's config. Accessing `run.model` would switch its predictions from the program to Keras."""
    return run.load_keras_engine().network.config


def write_repeated_lines(lines: list[str], path: Path) -> Path:
    path.write_text("\n".join(islice(cycle(lines), EXAMPLES)))
    return path


def run_sorted_by_length(ids: tf.RaggedTensor, function: Callable[..., tf.Tensor], xla: bool) -> np.ndarray:
    order = np.argsort(ids.row_lengths())
    results = []
    for indices in np.split(order, range(BATCH, len(order), BATCH)):
        batch = tf.gather(ids, indices).to_tensor()
        results.append(function(tf.pad(batch, [[0, 0], [0, -batch.shape[1] % 8]]) if xla else batch))
    return np.concatenate(results)[np.argsort(order)]


def compile_function(function: Callable[..., Any], xla: bool) -> Any:
    return tf.function(function, jit_compile=xla, reduce_retracing=not xla, autograph=False)


def create_text_workloads(data: Path, work_directory: Path) -> Iterator[Workload]:
    source = data / "sst2/stsa.binary.train"
    run = train_briefly(work_directory, {"train": source, "spelling": False}, {"cell": "lstm", "bidirectional": True})
    file, config = write_repeated_lines(source.read_text().splitlines(), work_directory / "texts.txt"), get_config(run)
    words = keras.layers.TextVectorization(
        vocabulary=config.encoding.tokenizer.vocabulary[2:], standardize="lower", ragged=True
    )
    model = build_keras_model(config)

    def build_keras_call(postprocess: Callable[..., Any], xla: bool) -> Callable[[], Any]:
        function = compile_function(lambda ids: tf.nn.softmax(model(ids)), xla)

        def run_workload() -> Any:
            labels, texts = zip(*(line.split(" ", 1) for line in file.read_text().splitlines()), strict=True)
            return postprocess(np.array(labels, int), run_sorted_by_length(words(tf.constant(texts)), function, xla))

        return run_workload

    def build_records(_: Any, rows: np.ndarray) -> Any:
        return [{"label": str(int(yes > no)), "probabilities": {"0": no, "1": yes}} for no, yes in rows.tolist()]

    yield "`predict`, text", partial(run.predict, file), partial(build_keras_call, build_records)
    yield (
        "`evaluate`, text",
        partial(run.evaluate, file),
        partial(build_keras_call, lambda true, rows: (rows.argmax(1) == true).mean()),
    )


def create_series_workloads(work_directory: Path) -> Iterator[Workload]:
    window, stride, file = 128, 8, work_directory / "log.csv"
    rows = window + stride * (EXAMPLES - 1)
    log = pl.DataFrame(np.random.default_rng(0).normal(size=(rows, 3)).round(3), ["x", "y", "z"])
    log.with_columns(label=np.arange(rows) // 5000 % 6).write_csv(file)
    run = train_briefly(
        work_directory, {"train": file, "target": "label", "window": window, "stride": stride}, {"cell": "gru"}
    )
    model, width = build_keras_model(get_config(run)), get_config(run).input_width

    def build_keras_call(xla: bool) -> Callable[[], Any]:
        function = compile_function(
            lambda batch: tf.nn.softmax(model(tf.reshape(batch, (-1, window * 3 // width, width)))), xla
        )

        def run_workload() -> float:
            table = pl.read_csv(file).to_numpy().astype(np.float32)
            windows = np.lib.stride_tricks.sliding_window_view(table, (window, 4))[::stride, 0]
            outputs = [function(windows[first : first + BATCH, :, :3]) for first in range(0, EXAMPLES, BATCH)]
            return (np.concatenate(outputs).argmax(1) == windows[:, window // 2, 3]).mean()

        return run_workload

    yield "`evaluate`, windows", partial(run.evaluate, file), build_keras_call


def create_language_workloads(data: Path, work_directory: Path) -> Iterator[Workload]:
    source = data / "tinyshakespeare/input.txt"
    run = train_briefly(
        work_directory, {"train": source, "tokens": "chars"}, {"cell": "lstm", "units": 128, "head": "language"}
    )
    file = write_repeated_lines(
        [line[:20] for line in source.read_text().splitlines() if line], work_directory / "lines.txt"
    )
    model, vocabulary = build_keras_model(get_config(run)), get_config(run).encoding.tokenizer.vocabulary
    lookup = keras.layers.StringLookup(vocabulary=vocabulary[2:], mask_token="")
    embedding, _, lstm, _, dense = model.layers

    def compute_log_probability(ids: tf.Tensor) -> tf.Tensor:
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(ids[:, 1:], model(ids[:, :-1]))
        return -tf.reduce_sum(tf.where(ids[:, 1:] > 0, losses, 0), axis=1)

    def build_score_call(xla: bool) -> Callable[[], Any]:
        function = compile_function(compute_log_probability, xla)

        def run_workload() -> Any:
            texts = file.read_text().splitlines()
            ids = lookup(tf.strings.unicode_split([f"\n{text}\n" for text in texts], "UTF-8"))
            scores = run_sorted_by_length(ids, function, xla).tolist()
            return [{"text": text, "log_probability": value} for text, value in zip(texts, scores, strict=True)]

        return run_workload

    def sample_next_token(token: tf.Tensor, states: Any) -> Any:
        output, states = lstm.cell(embedding(token), states)
        return tf.random.categorical(dense(output), 1)[0], states

    def build_sample_call(xla: bool) -> Callable[[], Any]:
        function = compile_function(sample_next_token, xla)

        def run_workload() -> str:
            token, states, text = tf.constant([2], tf.int64), [tf.zeros((1, lstm.units))] * 2, ""
            for _ in range(TOKENS):
                token, states = function(token, states)
                text += vocabulary[token.numpy()[0]]
            return text

        return run_workload

    yield "`score`, lines", lambda: run.score(file.read_text().splitlines()), build_score_call
    yield f"`sample`, {TOKENS} tokens", partial(run.sample, length=TOKENS), build_sample_call


def time_commands(work_directory: Path) -> None:
    (work_directory / "wrong.yaml").write_text("data: {train: wrong.yaml}\nmodel: {cel: gru}")
    spec, run = Path(__file__).parents[1] / "specs/vowels.yaml", work_directory / "vowels"
    test_file = rnnbuild.fit(spec, run, quiet=True).spec.data.test
    commands = {
        "import tensorflow": ["-c", "import tensorflow"],
        "--help": ["-m", "rnnbuild", "--help"],
        "A spec error": ["-m", "rnnbuild", "fit", work_directory / "wrong.yaml"],
        "check": ["-m", "rnnbuild", "check", spec],
        "predict": ["-m", "rnnbuild", "predict", run, "--data", test_file],
        "evaluate": ["-m", "rnnbuild", "evaluate", run],
    }
    calls = {
        name: partial(subprocess.run, [sys.executable, *arguments], capture_output=True)
        for name, arguments in commands.items()
    }
    times = {name: timing.median for name, timing in time_interleaved(calls, rounds=3, seconds_per_round=0.5).items()}
    for name, seconds in times.items():
        print(f"{name}: {seconds:.2f} s, or 1/{times['import tensorflow'] / seconds:.1f} of the import")


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(data: Path) -> None:
    table = Table("Workload", 1)
    with tempfile.TemporaryDirectory() as directory:
        data, work_directory = data.absolute(), Path(directory)
        for name, rnnbuild_call, build_keras_call in (
            *create_text_workloads(data, work_directory),
            *create_series_workloads(work_directory),
            *create_language_workloads(data, work_directory),
        ):
            candidates = {
                "rnnbuild": rnnbuild_call,
                "Keras": build_keras_call(False),
                "Keras + XLA": build_keras_call(True),
            }
            table.add_row(name, time_interleaved(candidates, rounds=3, seconds_per_round=0.5))
        table.print_geometric_mean()
        time_commands(work_directory)


if __name__ == "__main__":
    main()
