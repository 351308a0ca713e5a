"""The metadata that an exported model file embeds."""

import json
import zipfile

import pytest

from rnnbuild import RnnbuildError
from rnnbuild.export.metadata import STORED_KEYS, VERSION, parse_metadata, serialize_metadata
from tests.support.export_jobs import get_catalog_context
from tests.support.projects import FIXTURES


def read_fixture_metadata(version):
    with zipfile.ZipFile(FIXTURES / f"format_{version}/regression.tflite") as archive:
        (name,) = archive.namelist()
        return json.loads(archive.read(name))


@pytest.mark.parametrize("version", [1, 2])
def test_metadata_of_every_version_is_parsed(version):
    metadata = read_fixture_metadata(version)
    spec, encoding = parse_metadata(metadata)
    assert spec.data.features == [column.name for column in encoding.features] == metadata["features"]
    assert encoding.targets[0].mean == metadata["encoding"]["targets"][0]["mean"]


def test_serialized_metadata_has_the_stored_keys_and_restores_the_encoding():
    context = get_catalog_context("crf_tagger")
    metadata = json.loads(serialize_metadata(context, flatbuffer={}))
    assert metadata.keys() == STORED_KEYS
    assert parse_metadata(metadata)[1] == context.head.encoding


@pytest.mark.parametrize(
    ("parent_path", "key"),
    [
        ((), "flatbuffer"),
        (("encoding",), "targets"),
        (("encoding", "features", 0), "mean"),
        (("encoding", "conventions"), "decimal"),
        (("encoding", "conventions", "sampling"), "gap_factor"),
    ],
)
def test_renamed_key_is_rejected_instead_of_defaulted(parent_path, key):
    metadata = parent = read_fixture_metadata(2)
    for component in parent_path:
        parent = parent[component]
    parent[f"renamed_{key}"] = parent.pop(key)
    with pytest.raises(RnnbuildError, match=f"unknown.*renamed_{key}"):
        parse_metadata(metadata)


def test_newer_version_is_reported_before_its_unknown_keys():
    with pytest.raises(RnnbuildError, match=f"version {VERSION + 1}, from a newer rnnbuild"):
        parse_metadata(read_fixture_metadata(2) | {"version": VERSION + 1, "new_key": None})
