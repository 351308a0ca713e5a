"""Reads `model.keras`, a zip archive of a JSON config and HDF5 weights, without Keras."""

import io
import json
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from rnnbuild.model.config import ModelConfig
from rnnbuild.runs.weights import WeightShapes, get_weight_shapes
from rnnbuild.utils.arrays import Array

CONFIG_MEMBER = "config.json"
WEIGHTS_MEMBER = "model.weights.h5"
REGISTERED_NAME = "rnnbuild>Network"
NETWORK_KEYS = {"name", "blueprint"}


class StoredModel(NamedTuple):
    config: ModelConfig
    weights: dict[str, Array]  # By `<layer name>/<weight name>`.


def read_model_file(path: Path) -> StoredModel:
    """Return the config and the weights. Raise ValueError if they do not match, and BadZipFile for a wrong CRC."""
    with zipfile.ZipFile(path) as archive:
        # Reading checks each CRC, which Keras does not do for the weights. Format 1 has no other checksum.
        members = {name: archive.read(name) for name in archive.namelist()}
    config = _parse_config(json.loads(members[CONFIG_MEMBER]))
    with h5py.File(io.BytesIO(members[WEIGHTS_MEMBER]), "r") as file:
        return StoredModel(config, _read_weights(file, get_weight_shapes(config)))


def _parse_config(stored: dict[str, Any]) -> ModelConfig:
    if (name := stored.get("registered_name")) != REGISTERED_NAME:
        raise ValueError(f"its registered_name is {name!r}, but must be {REGISTERED_NAME!r}.")
    if unknown_keys := stored["config"].keys() - NETWORK_KEYS:
        raise ValueError(f"its config has the unknown keys {sorted(unknown_keys)}.")
    return ModelConfig.from_json(stored["config"]["blueprint"])


def _read_weights(file: h5py.File, layer_shapes: dict[str, WeightShapes]) -> dict[str, Array]:
    groups = _find_layer_groups(file)
    if groups.keys() != layer_shapes.keys():
        raise ValueError(f"it has weights for {sorted(groups)}, but its config has the layers {sorted(layer_shapes)}.")
    weights = {}
    for layer_name, shapes in layer_shapes.items():
        datasets = [groups[layer_name][str(index)] for index in range(len(groups[layer_name]))]
        stored_shapes = [dataset.shape for dataset in datasets]
        if stored_shapes != list(shapes.values()):
            raise ValueError(f"{layer_name} has the shapes {stored_shapes}, but needs {list(shapes.values())}.")
        for weight_name, dataset in zip(shapes, datasets, strict=True):
            weights[f"{layer_name}/{weight_name}"] = np.asarray(dataset[()], np.float32)
    return weights


def _find_layer_groups(file: h5py.File) -> dict[str, h5py.Group]:
    """Return the non-empty `vars` groups by layer name, which Keras stores as an attribute of each."""
    groups = {}

    def record_group(path: str, item: h5py.HLObject) -> None:
        if path.endswith("/vars") and not path.startswith("optimizer/") and len(item):
            groups[item.attrs["name"]] = item

    file.visititems(record_group)
    return groups
