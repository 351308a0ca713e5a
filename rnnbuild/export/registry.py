"""The export formats, by name. A new format is a subclass of `ExportFormat` and one entry here.

This module imports no format, so that the command line can list them without loading TensorFlow.
"""

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rnnbuild.export.formats.base import ExportContext, ExportFormat


@dataclass(frozen=True)
class FormatEntry:
    class_path: str  # `module:Class`, imported on first use.
    description: str  # The help text of the format's command-line flag.
    supports_quantization: bool = True
    is_firmware: bool = False  # Whether memory budgets, `max_steps` and the C name prefix apply.
    size_advice: str = ""  # A further remedy for an exceeded memory budget.

    def __call__(self, context: ExportContext) -> ExportFormat:
        """Return an instance of the format that exports `context`."""
        return pkgutil.resolve_name(self.class_path)(context)


EXPORT_FORMATS = {
    "saved_model": FormatEntry(
        "rnnbuild.export.formats.saved_model:SavedModelFormat",
        "A SavedModel, for TensorFlow and TensorFlow Serving. The default.",
        supports_quantization=False,
    ),
    "tflite": FormatEntry(
        "rnnbuild.export.formats.tflite:TfliteFormat",
        "A TFLite file, and a script that runs it.",
    ),
    "micro": FormatEntry(
        "rnnbuild.export.formats.micro:MicroFormat",
        "A model and its C++ wrapper, for TFLite Micro.",
        is_firmware=True,
        size_advice="--c, which is the smallest format",
    ),
    "c": FormatEntry(
        "rnnbuild.export.formats.c:CFormat",
        "One C99 source file and its header.",
        is_firmware=True,
    ),
}
DEFAULT_FORMAT = "saved_model"
