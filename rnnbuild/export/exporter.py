"""Writes exports. Each is run in its own runtime and compared with the trained model before it is published."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rnnbuild.compiler.budget import describe_excesses
from rnnbuild.errors import RnnbuildError
from rnnbuild.export.formats.base import ExportContext, ExportFormat, RuntimeMissingError
from rnnbuild.export.long_streams import select_stream_states, verify_long_stream
from rnnbuild.export.metadata import build_metadata
from rnnbuild.export.publish import publish_export, require_replaceable
from rnnbuild.export.registry import EXPORT_FORMATS, FormatEntry
from rnnbuild.export.verify import Verifier
from rnnbuild.utils.atomic_write import stage_directory


def export_model(context: ExportContext, formats: Sequence[str], destination: Path) -> dict[str, Any]:
    """Publish all of `formats` in `destination`, or none if one fails. Return the new content of `export.json`."""
    context = select_stream_states(context)
    export_formats = {name: EXPORT_FORMATS[name](context) for name in formats}
    paths = [path for export_format in export_formats.values() for path in export_format.paths]
    with stage_directory(destination) as staging_directory:
        require_replaceable(destination, paths)
        verifier = Verifier(context)
        files = {}
        for name, export_format in export_formats.items():
            for path in export_format.paths:
                (staging_directory / path).parent.mkdir(exist_ok=True)
            export_format.write(staging_directory)
            files[name] = _check_export(export_format, EXPORT_FORMATS[name], staging_directory, verifier)
        manifest = build_metadata(context.network.config) | {
            "no_step": context.program.no_step_reason,
            "stream_states": context.spec.edge.stream_states,
            "weights_sha256": context.weights_sha256,
            "verified_on": len(context.verification_sample),
            "scored_on": context.verification_sample.scored_count,
            "scored_split": context.verification_sample.scored_split,
            "trained": verifier.trained_metrics,
            "files": files,
        }
        return publish_export(staging_directory, destination, paths, manifest)


def _check_export(
    export_format: ExportFormat, entry: FormatEntry, directory: Path, verifier: Verifier
) -> dict[str, Any]:
    """Check the budgets and outputs of the export under `directory`. Return its record in the manifest's `files`."""
    model_path = export_format.paths[0]
    is_quantized = export_format.context.spec.edge.quantize and entry.supports_quantization
    record = {"path": model_path, "bytes": _count_bytes(directory / model_path), "quantized": is_quantized}
    record |= _check_footprint(export_format, entry, directory, is_quantized)
    try:
        loaded = export_format.load(directory)
        record |= verifier.verify(loaded, model_path, is_quantized)
        verify_long_stream(export_format.context, loaded, model_path)
    except RuntimeMissingError as error:
        return record | {"verified": False, "to_verify": str(error)}
    return record | {"verified": True}


def _check_footprint(
    export_format: ExportFormat, entry: FormatEntry, directory: Path, is_quantized: bool
) -> dict[str, Any]:
    """Return the manifest's entries for flash and RAM, or raise if the export exceeds a budget."""
    footprint = export_format.measure_footprint(directory)
    if footprint is None:
        return {}
    if excesses := describe_excesses(export_format.context.spec.edge, footprint.parts):
        advice = "Try a narrower model" if is_quantized else "Try --quantize or a narrower model"
        if entry.size_advice:
            advice += f", or {entry.size_advice}"
        problem = f"{export_format.paths[0]} does not fit, {footprint.target}, so nothing was exported."
        raise RnnbuildError(" ".join([problem, *excesses, f"{advice}. --flash and --ram set other budgets."]))
    totals = {memory: sum(parts.values()) for memory, parts in footprint.parts.items()}
    return totals | {"memory_for": footprint.target, "memory_parts": footprint.parts}


def _count_bytes(path: Path) -> int:
    """Return the size of a file, or the total size of the files under a directory."""
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
