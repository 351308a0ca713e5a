"""Validates the arguments of `Run.export`, before TensorFlow is imported."""

import re
from typing import Any

from rnnbuild.errors import RnnbuildError
from rnnbuild.export.registry import DEFAULT_FORMAT, EXPORT_FORMATS
from rnnbuild.spec import Spec
from rnnbuild.spec.edge import Edge

C_NAME_PATTERN = r"(?!(?:features|limits|math|stddef|stdint|stdio|stdlib|string|time)$)[A-Za-z][A-Za-z0-9_]{0,39}"
FIRMWARE_OPTIONS = {"name", "flash", "ram", "max_steps", "stream_functions"}


def resolve_export_options(spec: Spec, name: str | None, options: dict[str, Any]) -> tuple[list[str], Spec]:
    """Return the formats that `options` select, and `spec` with the other options applied to its `edge` section.

    Raise RnnbuildError for an option that those formats would ignore.
    """
    formats = [format_name for format_name in EXPORT_FORMATS if options.get(format_name)] or [DEFAULT_FORMAT]
    overrides = {key: value for key, value in options.items() if key not in EXPORT_FORMATS}
    edge = Edge.parse_arguments(spec.edge.model_dump(exclude_unset=True) | overrides)
    can_quantize = any(EXPORT_FORMATS[format_name].supports_quantization for format_name in formats)
    has_firmware = any(EXPORT_FORMATS[format_name].is_firmware for format_name in formats)
    if overrides.get("quantize") and not can_quantize:
        raise RnnbuildError("A SavedModel is always float. To quantise, add --tflite, --micro or --c.")
    if "tolerance" in overrides and not (can_quantize and edge.quantize):
        raise RnnbuildError("--tolerance has no effect without --quantize.")
    if overrides.keys() & {"input_scale", "input_offset"} and not ("c" in formats and edge.quantize):
        raise RnnbuildError("--input-scale and --input-offset require --c and --quantize.")
    option_names = {*overrides, "name"} if name else set(overrides)
    if (firmware_options := option_names & FIRMWARE_OPTIONS) and not has_firmware:
        raise RnnbuildError(
            f"--{min(firmware_options).replace('_', '-')} requires --micro or --c, "
            f"but the requested formats are: {', '.join(formats)}."
        )
    if name is not None and not re.fullmatch(C_NAME_PATTERN, name):
        raise RnnbuildError(
            f"--name must be a C identifier, such as gesture_2, and not that of a system header, but got {name!r}."
        )
    return formats, spec.override(edge=edge.model_dump(exclude_unset=True))
