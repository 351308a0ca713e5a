"""Writes `best.yaml`, and protects one that the user has edited or that belongs to another spec."""

import hashlib
import itertools
import shutil
from pathlib import Path

from rnnbuild.errors import RnnbuildError, logger
from rnnbuild.spec import Spec
from rnnbuild.spec.document import format_document, format_value
from rnnbuild.spec.paths import make_absolute, rebase_path
from rnnbuild.utils.atomic_write import replace_file

HEADING = "# Written by rnnbuild tune."
CHECKSUM_PREFIX = "# SHA-256 of the lines below: "


class BestSpecFile:
    def __init__(self, directory: Path, spec_file: Path | None, study_name: str) -> None:
        self.path = directory / "best.yaml"
        source = rebase_path(str(spec_file.resolve()), directory.resolve(), Path()) if spec_file else None
        # Either line identifies the owner: editing the spec changes the study, and renaming it changes the path.
        self._owner_lines = [f"# Spec: {format_value(source)}", f"# Study: {study_name}"]

    def require_replaceable(self) -> bool:
        """Raise RnnbuildError unless the file may be replaced. Return whether it must be backed up first."""
        if not self.path.exists():
            return False
        heading, _, remainder = self.path.read_text("utf-8", "replace").partition("\n")
        checksum_line, _, body = remainder.partition("\n")
        if heading != HEADING:
            problem = "exists and is not from an earlier search"
        elif not checksum_line.startswith(CHECKSUM_PREFIX):
            return True  # Earlier versions wrote no checksum, so an edit cannot be ruled out.
        elif checksum_line != _format_checksum(body):
            problem = "was modified after `tune` wrote it"
        elif set(self._owner_lines).isdisjoint(body.split("\n")):
            problem = "is the result of searching another spec"
        else:
            return False
        raise RnnbuildError(f"{self.path} {problem}. Move or delete it, or choose another directory with --out.")

    def write(self, spec: Spec) -> None:
        if self.require_replaceable():
            candidates = (self.path.with_name(f"best-backup-{index}.yaml") for index in itertools.count(1))
            backup = shutil.copy2(self.path, next(path for path in candidates if not path.exists()))
            logger.warning("%s had no checksum to show edits, so it was copied to %s.", self.path, backup)
        content = format_document(spec.model_dump(mode="json", exclude_unset=True), make_absolute(self.path.parent))
        body = "\n".join([*self._owner_lines, content])
        with replace_file(self.path) as file:
            file.write_text("\n".join([HEADING, _format_checksum(body), body]), "utf-8")


def _format_checksum(body: str) -> str:
    return CHECKSUM_PREFIX + hashlib.sha256(body.encode()).hexdigest()
