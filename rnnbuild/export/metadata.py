"""The metadata that another program needs to use an export. It is stored in `export.json` and in the model files."""

import json
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rnnbuild.data.encoding import UNKNOWN_CATEGORY, Encoding
from rnnbuild.errors import RnnbuildError
from rnnbuild.export.formats.base import ExportContext
from rnnbuild.model.config import ModelConfig
from rnnbuild.spec import Spec
from rnnbuild.spec.files import get_suffix
from rnnbuild.spec.task import TargetType

VERSION = 2
# The top-level keys of embedded metadata, in every version up to `VERSION`.
STORED_KEYS = frozenset(
    {"head", "labels", "yes_or_no", "features", "categories", "unknown_category", "targets", "offsets", "window"}
    | {"stride", "version", "weights_sha256", "tokenizer", "encoding", "spec", "flatbuffer"}
)


def build_metadata(config: ModelConfig) -> dict[str, Any]:
    """Return the description of the model's inputs and outputs."""
    encoding, task = config.encoding, config.task
    categories = {
        column.name: {category: index for index, category in enumerate(column.categories)}
        for column in encoding.features
        if column.categories
    }
    labels = encoding.labels
    if task.target_type is TargetType.TOKEN and encoding.tokenizer:
        labels = encoding.tokenizer.vocabulary
    return {
        "head": config.model.head.type,
        "labels": labels,
        "yes_or_no": encoding.yes_or_no,
        "features": [column.name for column in encoding.features],
        "categories": categories,
        "unknown_category": UNKNOWN_CATEGORY,
        "targets": [column.name for column in encoding.targets],
        "offsets": {column.name: column.offset for column in (*encoding.features, *encoding.targets) if column.offset},
        "window": None if task.carries_state else config.window,  # With a carried state, only training has windows.
        "stride": config.stride,
    }


def serialize_metadata(context: ExportContext, **extra: Any) -> str:
    """Return the JSON that a model file embeds: `build_metadata`, all that is needed to read new data, and `extra`.

    It contains none of the user's paths.
    """
    spec = context.spec
    encoding = TypeAdapter(Encoding).dump_python(context.head.encoding, mode="json")
    tokenizer = encoding.pop("tokenizer")
    data_options = spec.data.model_dump(mode="json", exclude={"validation", "test"}, exclude_unset=True)
    data_options["train"] = "data" + get_suffix(spec.data.get_paths("train")[0])
    metadata = build_metadata(context.network.config) | {
        "version": VERSION,
        "weights_sha256": context.weights_sha256,
        "tokenizer": tokenizer,
        "encoding": encoding,
        "spec": {"data": data_options, "model": {"head": spec.model.head.model_dump(mode="json")}},
    }
    return json.dumps(metadata | extra)


def parse_metadata(metadata: dict[str, Any]) -> tuple[Spec, Encoding]:
    """Return the spec and the encoding in embedded metadata.

    An unknown key is an error at any depth: if it were a renamed one, its field would silently take a default.
    """
    if metadata["version"] > VERSION:
        raise RnnbuildError(
            f"Its metadata has version {metadata['version']}, from a newer rnnbuild. "
            f"This one reads up to version {VERSION}. Upgrade rnnbuild."
        )
    if unknown_keys := metadata.keys() - STORED_KEYS:
        raise RnnbuildError(f"Its metadata has the unknown keys {sorted(unknown_keys)}.")
    stored_encoding = metadata["encoding"] | {"tokenizer": metadata["tokenizer"]}
    try:
        encoding = TypeAdapter(Encoding).validate_python(stored_encoding, extra="forbid")
    except ValidationError as error:
        key_paths = [".".join(map(str, details["loc"])) for details in error.errors()]
        raise RnnbuildError(f"Its encoding has the unknown, missing or invalid keys {key_paths}.") from error
    return Spec.model_validate(metadata["spec"]), encoding
