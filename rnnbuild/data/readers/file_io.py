"""Reads and decodes files, compressed or not."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rnnbuild.errors import RnnbuildError
from rnnbuild.utils.memory import require_memory

MAX_BYTES = 4 << 30  # After decompression.


@contextmanager
def open_decompressed(path: Path) -> Iterator[Any]:
    """Yield a binary stream of the file's decompressed content."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise RnnbuildError(f"Cannot read {path}: {error}.") from None


def read_bytes(path: Path) -> bytes:
    with open_decompressed(path) as file:
        # A compressed file is decompressed twice, so that an oversized one is never loaded.
        size = file.seek(MAX_BYTES + 1) if isinstance(file, gzip.GzipFile) else path.stat().st_size
        if size > MAX_BYTES:
            raise RnnbuildError(f"{path} contains over {MAX_BYTES >> 30} GiB, which is the limit for a file.")
        # Decoding holds the bytes and the text at once.
        require_memory(2 * size, f"{path}, which has {size / 2**20:,.0f} MiB,", "Use a smaller file.")
        if size:
            file.seek(0)
        return file.read()


def read_text(path: Path, encoding: str) -> str:
    """Return the text with line feeds as line ends, and no byte order mark."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise RnnbuildError(f"{path} is a spreadsheet. Save it as CSV.")
    advice = f"this is not {encoding} text. Set `data.encoding`, for example to cp1252 or utf-16."
    try:
        text = read_bytes(path).decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RnnbuildError(f"{path}:{line}: {advice}") from None
    if "\0" in text[:2]:  # UTF-16 with no byte order mark is often valid UTF-8.
        raise RnnbuildError(f"{path}:1: {advice}")
    text = io.IncrementalNewlineDecoder(None, translate=True).decode(text.removeprefix("\ufeff"), final=True)
    return text.replace("\n\ufeff", "\n")  # Concatenated files each have one.


def read_numbered_lines(path: Path, encoding: str) -> list[tuple[int, str]]:
    return list(enumerate(read_text(path, encoding).split("\n"), 1))
