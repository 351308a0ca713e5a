"""The `.ts` format of the UEA archive: after `@data`, one case per line, with its channels and then its label."""

from pathlib import Path

import polars as pl

from rnnbuild.data.columns.frame import CASE, LABEL_NAME, LINE
from rnnbuild.data.readers.file_io import read_numbered_lines
from rnnbuild.errors import RnnbuildError
from rnnbuild.spec.data import Data


def read_ts(path: Path, data: Data) -> pl.DataFrame:
    lines = ((line_number, line.strip()) for line_number, line in read_numbered_lines(path, data.encoding))
    lines = ((line_number, line) for line_number, line in lines if line and line[0] not in "#%")
    header: dict[str, str] = {}
    for _, line in lines:
        key, *values = line.lower().split()
        if key == "@data":
            break
        header[key] = "".join(values[:1])
    else:
        raise RnnbuildError(f"{path} has no `@data` line, so it is not a .ts file.")
    if header.get("@timestamps") == "true":
        raise RnnbuildError(f"{path} has time stamps, which are read only from tables. Save it as one.")
    labelled = "true" in (header.get("@classlabel"), header.get("@targetlabel"))

    cases: list[tuple[int, str | None, list[str]]] = []
    for line_number, line in lines:
        channels = line.split(":")
        label = channels.pop().strip() if labelled else None
        if not channels or (cases and len(channels) != len(cases[0][2])):
            expected = len(cases[0][2]) if cases else "at least 1"
            raise RnnbuildError(f"{path}:{line_number}: this case has {len(channels)} channels, not {expected}.")
        if len(lengths := {channel.count(",") + 1 for channel in channels}) > 1:
            raise RnnbuildError(f"{path}:{line_number}: this case's channels differ in length: {sorted(lengths)}.")
        cases.append((line_number, label, channels))
    if not cases:
        return pl.DataFrame()

    line_numbers, labels, case_channels = zip(*cases, strict=True)
    channel_texts = {f"channel_{n}": texts for n, texts in enumerate(zip(*case_channels, strict=True), 1)}
    frame = pl.DataFrame(
        {LINE: line_numbers, CASE: line_numbers, **channel_texts, **({LABEL_NAME: labels} if labelled else {})}
    )
    names = list(channel_texts)
    return frame.with_columns(pl.col(names).str.split(",")).explode(names).with_columns(pl.col(names).str.strip_chars())
