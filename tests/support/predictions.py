"""Helpers to write small tables and to compare predictions."""

import numpy as np

import rnnbuild
from tests.support.synthetic_data import write_file

ORIGIN_KEYS = ("rows", "file", "first_file", "group", "series", "case")


def write_table(path, separator=",", **columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    return write_file(path, "".join(separator.join(map(str, row)) + "\n" for row in rows))


def fit_model(data, epochs=1, out="run", **model):
    return rnnbuild.fit({"data": data, "model": model, "train": {"epochs": epochs}}, out, quiet=True)


def drop_origins(predictions):
    return [{key: value for key, value in prediction.items() if key not in ORIGIN_KEYS} for prediction in predictions]


def get_outputs(predictions):
    """Return the values or the probabilities, with a row for each prediction."""
    return np.array([np.ravel(p["values"] if "values" in p else [*p["probabilities"].values()]) for p in predictions])
