"""In every reader, a variant of a file yields the clean file's examples, or an error that names the cause."""

import io
import re
import unicodedata
from datetime import datetime

import polars as pl
import pytest

from rnnbuild import RnnbuildError
from tests.support.sample_files import SAMPLES, read_as_trained, save_sample_files
from tests.support.synthetic_data import write_file

TEXT_VARIANTS = {
    "a byte order mark": lambda lines: "\ufeff" + "\n".join(lines) + "\n",
    "CRLF": lambda lines: "\r\n".join(lines) + "\r\n",
    "CR": lambda lines: "\r".join(lines) + "\r",
    "decomposed accents": lambda lines: unicodedata.normalize("NFD", "\n".join(lines)),
    "no last line end": "\n".join,
    "spaces at line ends": lambda lines: " \n".join(lines) + " \n",
}
TABLE_VARIANTS = {
    "semicolons and decimal commas": lambda lines: "\n".join(lines).replace(",", ";").replace(".", ","),
    "a title": lambda lines: "\n".join(["Export du 3 mars", "", *lines]),
    "empty rows": lambda lines: f"\n\n{',' * lines[0].count(',')}\n".join(lines),
    "other headers": lambda lines: "\n".join([lines[0].upper().replace(",", " , "), *lines[1:]]),
    "quotes": lambda lines: "\n".join('"' + line.replace(",", '","') + '"' for line in lines),
    "other dates": lambda lines: re.sub(
        r"[\d-]{10} [\d:]{8}", lambda m: f"{datetime.fromisoformat(m[0]):%d %b %Y %I:%M %p}", "\n".join(lines)
    ),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_text_variants_yield_the_same_examples(name):
    expected = read_as_trained(save_sample_files(SAMPLES[name]))
    for variant, save in TEXT_VARIANTS.items():
        assert read_as_trained(save_sample_files(SAMPLES[name], f"données [数据] {variant}", save)) == expected, variant


@pytest.mark.parametrize("name", [name for name in SAMPLES if name not in ("running", "conll", "conllu")])
def test_empty_lines_are_ignored(name):
    assert read_as_trained(
        save_sample_files(SAMPLES[name], "spaced", lambda lines: "\n\n".join(["", *lines, ""]))
    ) == read_as_trained(save_sample_files(SAMPLES[name]))


@pytest.mark.parametrize("name", ["texts", "log", "forecast", "folders of tables"])
@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_variants_yield_the_same_examples(name, variant):
    assert read_as_trained(save_sample_files(SAMPLES[name], "other", TABLE_VARIANTS[variant])) == read_as_trained(
        save_sample_files(SAMPLES[name])
    )


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("encoding", ["gb18030", "utf-16", "utf-16-le"])
def test_other_encodings_require_data_encoding(name, encoding):
    def save(lines):
        return "\n".join(lines).encode(encoding)

    with pytest.raises(RnnbuildError, match=r"other/d.*:\d+: .*`data\.encoding`"):
        read_as_trained(save_sample_files(SAMPLES[name], "other", save))
    if name == "vectors":
        with pytest.raises(RnnbuildError, match=r"v\.txt must be .* UTF-8 encoding"):
            read_as_trained(save_sample_files(SAMPLES[name], "other", save, encoding=encoding))
    else:
        assert read_as_trained(save_sample_files(SAMPLES[name], "other", save, encoding=encoding)) == read_as_trained(
            save_sample_files(SAMPLES[name])
        )


@pytest.mark.parametrize("types", [{}, {"température": pl.Float32, "qui": pl.Categorical, "y": pl.Decimal(9, 2)}])
def test_parquet_matches_csv(types):
    spec, content = save_sample_files(SAMPLES["log"]), io.BytesIO()
    pl.read_csv(spec["data"]["train"], try_parse_dates=True).cast(types).rename({"qui": " QUI"}).write_parquet(content)
    assert read_as_trained(
        spec | {"data": spec["data"] | {"train": write_file("d.parquet", content.getvalue())}}
    ) == read_as_trained(spec)
