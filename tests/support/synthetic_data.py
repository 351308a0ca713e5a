"""Small generated data sets with a learnable signal."""

import json
from pathlib import Path

import numpy as np

from tests.support.model_catalog import MODEL_CATALOG

FILLER = ["the", "film", "was", "a", "very", "Äpfel", "дом", "plot", "and", "it", ",", "好", "看"]
CLUES = {"pos": "Good", "neg": "bad", "01": "νερο"}


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode() if isinstance(text, str) else text)
    return str(path)


def write_series(directory, count=90, regress=False, lengths=(3, 41), seed=0):
    """The class is which channel is raised. One channel is a pressure near 101,000."""
    rng, lines = np.random.default_rng(seed), ["@classLabel true", "@data"]
    for index in range(count):
        values = rng.normal(size=(3, rng.integers(*lengths)))
        values[index % 3] += 2
        label = 500 + 10 * values[0].mean() if regress else "abc"[index % 3]
        values[2] = 101_000 + 50 * values[2]
        lines.append(":".join([*(",".join(f"{v:.3f}" for v in channel) for channel in values), str(label)]))
    return {"train": write_file(directory / "series.ts", "\n".join(lines))}


def generate_sentence(rng, clue):
    words = list(rng.choice(FILLER, rng.integers(2, 14)))
    words.insert(rng.integers(min(len(words), 6)), clue)
    return " ".join(words)


def write_texts(directory, count=120):
    rng, labels = np.random.default_rng(0), list(CLUES) * (count // 3)
    return {
        "train": write_file(
            directory / "texts.txt", "".join(f"{label} {generate_sentence(rng, CLUES[label])}\n" for label in labels)
        )
    }


def write_log(directory, rows=400):
    rng, time = np.random.default_rng(0), np.arange(rows)
    a = np.sin(time / 4) + rng.normal(size=rows) / 20
    b = 101_000 + 300 * np.cos(time / 7) + rng.normal(size=rows)
    lines = (
        f"{t},{a[t]:.3f},{b[t]:.1f},{['idle', 'run', 'stop'][t // 9 % 3]},{int(a[t] > 0)},{int(b[t] > 101_000)}"
        for t in time
    )
    return {"train": write_file(directory / "log.csv", "\n".join(["time,a,b,mode,hot,wet", *lines]))}


def write_conll(directory, count=120):
    """Names are capitalised, and verbs end in -ing; most of both are seen only once."""
    rng, lines = np.random.default_rng(0), []

    def generate_stem():
        return "".join(rng.choice(list("bcdfklmptaeoä"), 5))

    for _ in range(count):
        for kind in rng.integers(3, size=rng.integers(1, 7)):
            lines += [
                [f"{generate_stem().title()} B-NAME", f"{generate_stem().title()} I-NAME", "of O"],
                [f"{generate_stem()}ing B-VERB"],
                [f"{generate_stem()} O"],
            ][kind]
        lines.append("")
    return {"train": write_file(directory / "tags.conll", "\n".join(lines))}


def write_corpus(directory, count=150):
    rng = np.random.default_rng(0)
    lines = (
        f"the {rng.choice(['cat', 'dog', '<unk>'])} {rng.choice(['sat', 'ran'])} on the mat ." for _ in range(count)
    )
    return {"train": write_file(directory / "running.txt", "\n".join(lines))}


WRITERS = {"series": write_series, "text": write_texts, "log": write_log, "conll": write_conll, "running": write_corpus}


def make_spec(name, directory, **train):
    source, data, model = MODEL_CATALOG[name]
    regress = {"regress": True} if "regress" in str(model["head"]) else {}
    return {"data": WRITERS[source](Path(directory), **regress) | data, "model": model, "train": train}


def write_spec_file(name, model=None, **train):
    spec = make_spec(name, Path().absolute(), **train)
    return write_file("spec.yaml", json.dumps(spec | {"model": spec["model"] | (model or {})}))
