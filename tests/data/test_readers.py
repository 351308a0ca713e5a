"""Each variant of a file yields the clean file's values, or an error with the line number."""

import csv
import gzip
import io
import json
from datetime import datetime, timedelta
from pathlib import Path
from unittest.mock import patch

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnbuild import RnnbuildError
from rnnbuild.data import readers
from rnnbuild.data.columns.frame import CASE, LABEL_NAME, LINE, get_user_columns
from rnnbuild.data.columns.numbers import parse_numbers
from rnnbuild.data.columns.times import parse_timestamps
from rnnbuild.data.readers import csv_rows
from rnnbuild.spec.data import Data
from tests.support.synthetic_data import write_file

CLEAN = "time,temp\n1,20.5\n2,21.25\n3,-0.5\n"


def read_content(content, name="d.csv", file_format="table", **options):
    return readers.read_file(Path(write_file(name, content)), file_format, Data(train=name, **options))


def to_columns(frame):
    return frame.select(get_user_columns(frame)).to_dict(as_series=False)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufefftime;temp\r\n1;20,5\r\n2;21,25\r\n3;-0,5\r\n",
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", "   ").replace("\n", " \n "),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n,\n"),
        CLEAN.strip(),
        "Readings of May\n\n" + CLEAN,
        "Readings,\n,\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        '"time","temp"\n"1","20,5"\n"2","21,25"\n"3","-0,5"\n',
        "time,temp\n1,20.5\ntime,temp\n2,21.25\n3,-0.5\n",
        "\ufefftime,temp\n1,20.5\n\ufefftime,temp\n2,21.25\n3,-0.5\n",
    ],
)
@pytest.mark.parametrize("options", [{}, {"target": "temp"}])
def test_dialects_yield_the_same_table(content, options):
    frame = parse_numbers(read_content(content, **options), {"time": "time", "temp": "temp"}, None)
    assert to_columns(frame) == {"time": [1, 2, 3], "temp": [20.5, 21.25, -0.5]}


def test_other_file_formats_yield_the_same_table():
    expected = {"text": ["a", "b"], "label": ["1", "0"]}
    parquet = io.BytesIO()
    pl.DataFrame({"text": ["a", "b"], "label": [1, 0]}).write_parquet(parquet)
    assert to_columns(read_content(parquet.getvalue(), "d.parquet")) == expected
    assert to_columns(read_content('{"text": "a", "label": 1}\n\n{"label": "0", "text": "b"}\n', "d.jsonl")) == expected
    assert to_columns(read_content(gzip.compress(b"text,label\na,1\nb,0\n"), "d.csv.gz")) == expected
    assert to_columns(read_content("text,label\na,1\nb,0\n".encode("utf-16"), encoding="utf-16")) == expected
    assert to_columns(read_content("a,1\nb,0\n", columns=["text", "label"])) == expected


def test_null_like_words_and_numeric_labels_stay_strings():
    assert to_columns(read_content("text,label\nnull,1\nNA,01\nnan,1.0\nNone,1\n")) == {
        "text": ["null", "NA", "nan", "None"],
        "label": ["1", "01", "1.0", "1"],
    }
    assert to_columns(read_content('{"y": 1.0}\n{"y": 1}\n{"y": 1.50}\n', "d.jsonl")) == {"y": ["1.0", "1", "1.50"]}


def test_unclosed_quote_in_tsv_is_literal():
    frame = read_content('label\ttext\na\tone\nb\t"two\na\tthree\nb\tfour"\na\t"five ""5"""\n', "d.tsv")
    assert frame["text"].to_list() == ["one", '"two', "three", 'four"', 'five "5"']


@given(
    st.lists(
        st.tuples(st.text('ab ,;"\n\t好', min_size=1).map(lambda t: f"x{t}x"), st.sampled_from("pq")),
        min_size=1,
        max_size=8,
    ),
    st.sampled_from(",;|"),
)
def test_csv_module_output_round_trips_with_line_numbers(rows, separator):
    written = io.StringIO()
    csv.writer(written, delimiter=separator).writerows([("text", "label"), *rows])
    frame = read_content(written.getvalue(), text="text", target="label")
    assert frame.select("text", "label").rows() == rows
    assert frame[LINE][-1] == 1 + len(rows) + sum(text.count("\n") for text, _ in rows[:-1])


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("a,b\n1,2\n3,4,5\n6,7\n", "d.csv", r"d.csv:3: this row has 3 fields"),
        ('a,b\n1,x\n2,"open\n3,y\n', "d.csv", r"d.csv:3: a field starts with a quote"),
        ("a,b,a\n1,2,3\n", "d.csv", "'a' more than once"),
        ("1,2\n3,4\n", "d.csv", "`data.columns`"),
        ("a,b\nx,y\né,z\n".encode("latin-1"), "d.csv", r"d.csv:3: .*`data.encoding`"),
        ("a,b\nx,y\n".encode("utf-16"), "d.csv", "`data.encoding`"),
        ("a,b\n", "d.csv", "contains no data"),
        ("", "d.csv", "contains no data"),
        ("not zipped", "d.csv.gz", "Cannot read"),
        ('\n""', "d.csv", "d.csv"),
        ("PK", "d.xlsx", "Save it as CSV"),
        ('{"a": "cut \\ud83d"}', "d.jsonl", "d.jsonl:1: .*unpaired surrogate"),
        (",".join(f"c{n}" for n in range(10_001)) + "\n1" + ",1" * 10_000, "d.csv", "the limit is 10,000 columns"),
        ("junk", "d.parquet", "not a Parquet file"),
        ('{"a": 1}\n[2]\n', "d.jsonl", "d.jsonl:2"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_malformed_tables_are_rejected(content, name, message):
    with pytest.raises(RnnbuildError, match=message):
        read_content(content, name)


@pytest.mark.parametrize(
    ("written", "decimal", "numbers"),
    [
        (["1,234.5", "2,000"], None, [1234.5, 2000]),
        (["1.234,5", "2.000"], None, [1234.5, 2000]),
        (["0,918", "1,234"], None, [0.918, 1.234]),
        (["1 234,5", "\u22123"], None, [1234.5, -3]),
        (["1,234", "5"], ",", [1.234, 5]),
        (["1,234", "5"], ".", [1234, 5]),
        (["1.200", "0.918"], None, [1.2, 0.918]),
        (["1.200", "950"], ",", [1200, 950]),
        (["1e3", "NA", "inf", "1e39"], None, [1000, None, None, None]),
    ],
)
def test_number_formats_are_parsed(written, decimal, numbers):
    assert (
        parse_numbers(read_content("v;w\n" + "".join(f"{v};x\n" for v in written)), {"v": "v"}, decimal)["v"].to_list()
        == numbers
    )


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (["5", "1,234"], "d.csv:3: .*two ways"),
        (["950", "1.050"], "d.csv:3: .*two ways"),
        (["1.5", "2.5", "3,5"], "d.csv:4: .*'3,5'"),
        (["1", "12 kg"], "d.csv:3: .*'12 kg'"),
    ],
)
def test_ambiguous_numbers_are_rejected(written, message):
    with pytest.raises(RnnbuildError, match=message):
        parse_numbers(read_content("v;w\n" + "".join(f"{v};x\n" for v in written)), {"v": "v"}, None)


@pytest.mark.parametrize(
    "time_format",
    [
        "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S.%fZ", "%Y-%m-%dT%H:%M+01:00", "%Y/%m/%d %H:%M", "%d.%m.%Y %H:%M",
        "%m/%d/%Y %I:%M %p", "%d/%m/%y %H:%M", "%d %b %Y %H:%M", "%a, %B %d, %Y %H:%M", "%Y年%m月%d日 %H:%M",
        "%Y-%m-%d %H:%M:%S CET", "%a %b %d %Y %H:%M:%S GMT+0100", "%c", "%a %b %d %H:%M:%S UTC %Y", "%Y-%m-%d_%H-%M-%S",
        "%d.%m.%Y %H.%M", "%Y%m%dT%H%M%SZ", "%Y-%m-%d %H:%M:%S:000", "%d%b%Y:%H:%M:%S", "%d/%b/%y:%H:%M:%S -0700",
        "%Y-%m-%d %H:%M:%S +0000 UTC", "%Y-%m-%d %I %p", "%Y年%m月%d日%H:%M",
    ],
)  # fmt: skip
def test_time_formats_are_detected(time_format):
    times = [datetime(2024, 1, 1) + timedelta(hours=37 * n) for n in range(30)]
    frame = read_content("t;v\n" + "".join(f"{time.strftime(time_format)};1\n" for time in times))
    assert set(parse_timestamps(frame, {"t": "t"}, Data(train="d")).diff().drop_nulls()) == {37 * 3600}


def test_time_components_are_joined_and_ambiguous_dates_are_rejected():
    parts = read_content("y,m,d,h\n2023,12,31,23\n2024,1,1,1\n")
    assert parse_timestamps(parts, {name: name for name in "ymdh"}, Data(train="d")).diff()[1] == 7200
    ambiguous = read_content("t,v\n01/02/2024,1\n01/03/2024,1\n")
    with pytest.raises(RnnbuildError, match=r"d.csv:2: .*`data.time_format`"):
        parse_timestamps(ambiguous, {"t": "t"}, Data(train="d"))
    assert parse_timestamps(ambiguous, {"t": "t"}, Data(train="d", time_format="%d/%m/%Y")).diff()[1] == 29 * 86400
    for unusual in ("2024-01-01 ٠٨:٣٠", "20٢٤0101"):
        with pytest.raises(RnnbuildError, match=r"d\.csv:2: "):
            parse_timestamps(read_content(f"t,v\n{unusual},1\n"), {"t": "t"}, Data(train="d"))
    with pytest.raises(RnnbuildError, match=r"d.csv:3: .*'soon'"):
        parse_timestamps(read_content("t,v\n2024-01-01,1\nsoon,1\n"), {"t": "t"}, Data(train="d"))


def group_sentences(frame, column):
    return frame.group_by(CASE, maintain_order=True).agg(column)[column].to_list()


def test_conll_keeps_hash_tokens_and_drops_the_document_marker():
    frame = read_content("-DOCSTART- O\nOn O\n# O\n#monday B-DAY\n\n\n# a real comment\nYes O\n", "d.conll", "conll")
    assert group_sentences(frame, "column_1") == [["On", "#", "#monday"], ["Yes"]]


def test_conllu_skips_ranges_and_empty_nodes():
    lines = [
        f"{n}\t{form}\t_\tX" + "\t_" * 6
        for n, form in zip(["1", "2-3", "2", "3", "3.1", "4"], ["a", "bc", "b", "c", "e", "1 000"], strict=True)
    ]
    assert group_sentences(read_content("\n".join(["# text = a bc", *lines]), "d.conllu", "conll"), "form") == [
        ["a", "b", "c", "1 000"]
    ]


def test_labelled_lines_are_parsed():
    expected = {"text": ["good  film", ""], "label": ["pos", "01"]}
    for content in ("pos good  film\n\n01\n", "__label__pos\tgood  film\r\n__label__01"):
        assert to_columns(read_content(content, "d.txt", "labelled")) == expected
    assert to_columns(read_content("very good\ta film\n", "d.txt", "labelled"))["label"] == ["very good"]


def test_ts_files_are_parsed():
    frame = read_content("# about\n@CLASSLABEL TRUE a b\n@Data\n1,2:3,4:a\n\n5:6:b\n", "d.ts", "ts")
    assert to_columns(frame) == {"channel_1": ["1", "2", "5"], "channel_2": ["3", "4", "6"], "label": ["a", "a", "b"]}
    assert frame[LINE].to_list() == [4, 4, 6]


@pytest.mark.parametrize(
    ("content", "file_format", "message"),
    [
        ("@classLabel true\n@data\n1,2:3,4:a\n1,2:a\n", "ts", ":4: this case has 1 channels, not 2"),
        ("@classLabel true\n@data\n1,2:3:a\n", "ts", ":3: .*differ in length"),
        ("1,2:a\n", "ts", "no `@data` line"),
        ("a O\nb O\nc\nd O\n", "conll", ":3: this line has 1 columns"),
        ("__label__a __label__b text\n", "labelled", ":1: this has several labels"),
    ],
)
def test_malformed_lines_are_rejected(content, file_format, message):
    with pytest.raises(RnnbuildError, match=message):
        read_content(content, "d.txt", file_format)


@given(st.text("ab \n好", min_size=1, max_size=30), st.sampled_from([1, 700]))
def test_corpus_rows_concatenate_to_the_text(text, repeats):
    assert "".join(read_content(text * repeats, "d.txt", "text")["text"]) == (text * repeats).removesuffix("\n") + "\n"


def test_class_directories_are_read():
    for name, text in (("texts/好/1.txt", "yes\n"), ("texts/bad/1.txt", "no"), ("texts/bad/.DS_Store", "x")):
        write_file(name, text)
    assert to_columns(readers.read_file(Path("texts"), "folders", Data(train="texts"))) == {
        "text": ["no", "yes"],
        "label": ["bad", "好"],
    }
    write_file("logs/walk/1.csv", "x,y\n1,2\n3,4\n")
    write_file("logs/wave/1.csv", "Y;X\n6;5\n")
    assert to_columns(readers.read_file(Path("logs"), "folders", Data(train="logs"))) == {
        "x": ["1", "3", "5"],
        "y": ["2", "4", "6"],
        "label": ["walk", "walk", "wave"],
    }


FRAGMENTS = [
    "a",
    "1",
    "2.5",
    ",",
    ";",
    "\t",
    " ",
    "\n",
    "\n",
    '"',
    ":",
    "#",
    "@data\n",
    "@classLabel true\n",
    "{}",
    json.dumps({"a": 1}),
    "\0",
]


@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join), min_size=5, max_size=5))
def test_random_text_returns_rows_or_a_located_error(texts):
    for text in texts:
        for name, file_format in (
            ("d.csv", "table"),
            ("d.jsonl", "table"),
            ("d", "ts"),
            ("d", "conll"),
            ("d", "labelled"),
        ):
            try:
                frame = read_content(text, name, file_format)
            except RnnbuildError as error:
                assert str(error).startswith(name)
            else:
                assert 1 <= frame[LINE].min() <= frame[LINE].max() <= text.count("\n") + 1


@pytest.mark.parametrize(
    ("content", "time_format", "intervals"),
    [
        ("day;month;year\n31;12;2023\n2;1;2024", None, [2 * 86400]),
        ("hour;minute;second\n1;59;58\n2;0;1", None, [3]),
        ("date;hour\n2024-01-01;23\n2024-01-02;1", None, [7200]),
        ("date;clock\n02/01/2020;23:00\n03/01/2020;01:00", "%d/%m/%Y %H:%M", [7200]),
        ("t;v\n20200131;1\n20200201;1", None, [86400]),
        (
            "t;v\n20-01-30;1\n20-01-31;1\n20-02-01;1\n20-02-13;1\n21-01-01;1",
            None,
            [86400] * 2 + [12 * 86400, 323 * 86400],
        ),
        ("t;v\n23:59:59;1\n00:00:01;1", None, [2]),
        ("t;v\n00:01;1\n00:00;1\n23:59;1\n23:58;1", None, [-60] * 3),
        ("t;v\n23:59:00-05:00;1\n00:01:00-05:00;1", None, [120]),
        ("d;h\n2024-01-20;11 AM\n2024-01-20;01 PM", None, [7200]),
        ("t;v\n59:58.0;1\n59:59.0;1\n00:00.0;1", None, [60] * 2),
        ("t;v\n2024/1/20 上午11:00;1\n2024/1/20 下午12:00;1\n2024/1/20 下午1:00;1", None, [3600] * 2),
        ("t;v\n11:00 a.m.;1\n01:00 p.m.;1", None, [7200]),
        ("t;v\nNov-69;1\nDec-69;1\nJan-70;1", None, [30 * 86400, 31 * 86400]),
        ("t;v\n31/12/99;1\n01/01/00;1", None, [86400]),
        ("t;v\n1980 Q4;1\n1981 Q1;1", None, [92 * 86400]),
        ("t;v\nQ4 1980;1\nQ1 1981;1", None, [92 * 86400]),
        ("t;v\n03/04/2024 10:00;1\n03/04/2024 10:01;1", None, [60]),
        ("t;v\n2024-01-20 23:00;1\n2024-01-21;1", None, [3600]),
        ("t;v\n2024-01-01 00:00:00.75;1\n2024-01-01 00:00:01.00;1", "%Y-%m-%d %H:%M:%S.%f", [0.25]),
        ("t;v\n2024010123;1\n2024010201;1", "%Y%m%d%H", [7200]),
    ],
)
def test_unusual_time_formats_are_parsed(content, time_format, intervals):
    frame = read_content(content)
    columns = {name: name for name in get_user_columns(frame) if name != "v"}
    assert parse_timestamps(frame, columns, Data(train="d", time_format=time_format)).diff().to_list()[1:] == intervals


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("t;v\n10:00;1\n10:01;1\nTotal;2", ":4: .*'Total'"),
        ("t;u;v\n2024-01-20;10:00;1\n2024-01-20;;1\n2024-01-20;12:00;1", ":3: .*'u'"),
    ],
)
def test_invalid_times_are_rejected(content, message):
    frame = read_content(content)
    with pytest.raises(RnnbuildError, match=message):
        parse_timestamps(frame, {name: name for name in get_user_columns(frame) if name != "v"}, Data(train="d"))


def test_thousands_separators_in_tsv():
    with pytest.raises(RnnbuildError, match=r":3: .*two ways"):
        parse_numbers(read_content("v\tw\n882\tx\n1.097\tx\n"), {"v": "v"}, None)
    assert parse_numbers(read_content("v\tw\n101\tx\n100.741\tx\n"), {"v": "v"}, None)["v"].to_list() == [101, 100.741]


def test_text_overflow_into_unnamed_column_is_rejected():
    with pytest.raises(RnnbuildError, match=":3: this row has 3 fields"):
        read_content("id,text,\n1,good,\n2,bad, awful film\n3,fine,\n", text="text")
    assert read_content("text,y,\ngood,a,\nbad,b,checked\nfine,a,\n", text="text")["y"].to_list() == ["a", "b", "a"]


@given(
    st.lists(
        st.lists(st.sampled_from(["", "a", " b ", "a,b", "x\ny", 'say "a"']), min_size=2, max_size=2), max_size=12
    ),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(",\t"),
    st.integers(0, 30),
)
def test_block_size_does_not_change_rows(rows, quoting, separator, size):
    written, rows = io.StringIO(), [["text", "y"], ["first", "a"], *rows]
    csv.writer(written, delimiter=separator, quoting=quoting).writerows(rows)
    expected = read_content(written.getvalue(), text="text", target="y")
    with patch.multiple(csv_rows, BLOCK_CHARACTERS=size, BLOCK_ROWS=size // 4 + 1):
        actual = read_content(written.getvalue(), text="text", target="y")
    assert actual[LINE].equals(expected[LINE])
    assert actual.select("text", "y").rows() == [(a.strip(), b.strip()) for a, b in rows[1:] if a or b]


def test_tsv_combines_stray_quotes_short_rows_and_multiline_fields():
    frame = read_content(
        'y\ttext\tnote\na\t"opens\tx\nb\tshort\na\tsize 5"\tx\nb\t"two\nlines"\tx\na\tend\tx\n', "d.tsv"
    )
    assert frame["text"].to_list() == ['"opens', "short", 'size 5"', "two\nlines", "end"]
    assert frame[LINE].to_list() == [2, 3, 4, 5, 7]


def test_missing_tab_reports_its_line():
    with pytest.raises(RnnbuildError, match=":5: other lines have a tab"):
        read_content("very good\tfilm\n" * 4 + "very good nice film", "d.txt", "labelled")


def test_labels_with_spaces_in_a_small_file():
    path = Path(write_file("d.txt", "very good\tnice film\nvery bad\tawful film\nso so\tfine"))
    assert readers.read_file(path, "labelled", Data(train="d.txt"))[LABEL_NAME].to_list() == [
        "very good",
        "very bad",
        "so so",
    ]
