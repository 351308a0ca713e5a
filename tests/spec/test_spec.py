from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from rnnbuild import RnnbuildError
from rnnbuild.spec import load_spec
from rnnbuild.spec.schema import get_alternatives_at, get_json_schema
from tests.support.assertions import run_in_subprocess
from tests.support.synthetic_data import write_file

BASE_SPEC = "data:\n  train: d.csv\n  text: review\n  target: stars\n"


def load_text(text, *overrides):
    write_file("here/d.csv", "review,stars\n")
    return load_spec(write_file("here/spec.yaml", text), overrides)


def get_error_lines(text, *overrides):
    with pytest.raises(RnnbuildError) as caught:
        load_text(text, *overrides)
    return str(caught.value).replace("here/", "").splitlines()


def test_paths_are_relative_to_the_spec():
    assert load_text(BASE_SPEC).data.train == str(Path("here/d.csv").absolute())


def test_misspelt_key_reports_line_and_suggestion():
    assert get_error_lines(BASE_SPEC + "model:\n  cell: lstm\n  gates:\n    peehpole: true\n") == [
        "spec.yaml:8: model.gates.peehpole is not an option. Did you mean 'peephole'?"
    ]


def test_misplaced_key_reports_its_section():
    assert "belongs under `train`" in get_error_lines(BASE_SPEC + "model:\n  epochs: 3\n")[0]


def test_duplicate_key_reports_both_lines():
    assert get_error_lines(BASE_SPEC + "train:\n  seed: 1\n  epochs: 2\n  seed: 2\n") == [
        "spec.yaml:8: train.seed appears twice, on lines 6 and 8."
    ]


@pytest.mark.parametrize("literal", ["1e-3", "1.0e-3", "0.001", "1E-3", ".001"])
def test_number_literals_are_parsed(literal):
    assert load_text(f"{BASE_SPEC}train: {{learning_rate: {literal}}}").train.learning_rate == 0.001


@pytest.mark.parametrize("word", ["no", "on", "010", "1.0", "1e3", "2020-01-01", "12:30", "True"])
def test_implicit_yaml_types_stay_strings(word):
    data = load_text(
        f"data:\n  train: d.csv\n  text: t\n  target: {word}\n  labels:\n    {word}: {word}\n    null: null\n"
    ).data
    assert (data.target, data.labels) == (word, {word: word, "null": None})


@pytest.mark.parametrize("size", ["true", "0", "2.5", "-1", "many", "99999"])
def test_invalid_size_reports_allowed_range(size):
    (message,) = get_error_lines(f"{BASE_SPEC}model:\n  units: {size}\n")
    assert message.startswith("spec.yaml:6: model.units must be an integer from 1 to 16384")
    assert f"but got '{size}'" in message


def test_all_errors_are_reported_in_line_order():
    messages = get_error_lines(
        "data:\n  train: absent.csv\n  text: t\n  target: y\n  stride: 3\n"
        "model:\n  gates: {peephole: true}\n  residual: true\n  head: {type: classify, pool: maks}\n"
        "train:\n  epochs: ten\n"
    )
    assert [line.split()[:2] for line in messages] == [
        ["spec.yaml:2:", "data.train"],
        ["spec.yaml:5:", "data.stride"],
        ["spec.yaml:7:", "model.gates.peephole"],
        ["spec.yaml:8:", "model.residual"],
        ["spec.yaml:9:", "model.head.pool"],
        ["spec.yaml:11:", "train.epochs"],
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.gates.peephole=true"], "no effect with this cell: it is an option of lstm"),
        (["model.head.crf=true"], "no effect with this head: it is an option of tag"),
        (["model.cell=lstm", "model.gates={bias: false, forget_bias: 2}"], "forget_bias has no effect"),
        (["model.patch=4"], "patch has no effect on text"),
        (["data.missing=drop"], "missing has no effect on text"),
        (["data.format=labelled"], "text has no effect on labelled files"),
        (["data.text=null", "data.tokens=chars"], "tokens has no effect on a series"),
        (["model.units=[4, 4]", "model.depth=3"], "lists 2 widths"),
        (["model.units=4", "model.gates.rank=4"], "rank must be below"),
        (["model.head=language", "model.bidirectional=true"], "would see its target"),
        (["data.format=ts", "model.head=language"], "requires `data.format` to be"),
        (["data.target=Review"], "also an input"),
        (["data.target=null"], "target is required"),
        (["data.validation=0.5", "data.test=0.5"], "nothing to train on"),
        (["data.validation=1.0"], "validation must be"),
        (["data.validation={rows: [9, 3]}"], "first row and then the last"),
        (["data.validation=0", "train.patience=2"], "patience has no effect"),
        (["data.encoding=klingon"], "must be an encoding"),
        (["train.learning_rate=.nan"], "must be a number above 0"),
        (["model.cell=absent.py:cell"], "names no file"),
        (["epochs"], "KEY=VALUE"),
    ],
)
def test_invalid_option_combinations_are_rejected(overrides, message):
    assert message in "\n".join(get_error_lines(BASE_SPEC, *overrides))


def test_set_overrides_and_adds():
    spec = load_text(
        BASE_SPEC + "model: {head: classify, units: 3}", "model.head.pool=mean", "model.units=[4,5]", "train.seed=7"
    )
    assert (spec.model.head.pool, spec.model.widths, spec.train.seed) == ("mean", [4, 5], 7)
    assert get_error_lines(BASE_SPEC + "train: {epochs: 3}", "train.epochs=0")[0].startswith(
        "--set: train.epochs must be"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a spec"),
        ("- a\n", "is not a spec"),
        ("model: {}\n", "data is required"),
        ("data:\n\ttrain: d.csv\n", "spec.yaml:2: not valid YAML.*tabs"),
        ("data:\n  train: *.csv\n", "Quote a value that starts"),
        ("data: &a [*a]\n", "levels of nesting"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "100,000 values"),
        ("data: " + "[" * 5000, "levels of nesting"),
        ("data: \xe9".encode("latin-1"), "not in UTF-8"),
    ],
    ids=range(9),
)
def test_malformed_files_are_rejected(text, message):
    with pytest.raises(RnnbuildError, match=message):
        load_text(text)


def test_bom_and_crlf_are_ignored():
    assert load_text("\ufeff" + BASE_SPEC.replace("\n", "\r\n")) == load_text(BASE_SPEC)


def test_mapping_is_validated_like_a_file():
    data = {"train": Path(write_file("d.txt", "")), "labels": {0: None}}
    assert load_spec({"data": data, "train": {"learning_rate": 1e-5}}).data.labels == {"0": None}
    with pytest.raises(RnnbuildError, match=r"model\.units must be"):
        load_spec({"data": data, "model": {"units": True}})


def test_schema_accepts_bundled_specs_and_rejects_invalid_ones():
    root = Path(__file__).parents[2]
    paths = [*root.glob("specs/*.yaml"), *root.glob("benchmarks/specs/*.yaml")]
    assert paths
    for path in paths:
        jsonschema.validate(yaml.safe_load(path.read_text("utf-8")), get_json_schema())
    for model in ({"units": 0}, {"head": "sort"}, {"gates": {"peehpole": True}}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"data": {"train": "d.csv"}, "model": model}, get_json_schema())


OPTIONS = [
    ".".join((*keys, name))
    for keys in (
        (),
        ("data",),
        ("model",),
        ("train",),
        ("model", "gates"),
        ("model", "head"),
        ("model", "embedding"),
        ("data", "test"),
    )
    for alternative in get_alternatives_at(keys)
    for name in alternative.get("properties", ())
]
VALUES = [
    "",
    "0",
    "1",
    "0.5",
    "true",
    "x",
    "tag",
    "lstm",
    "[]",
    "[1]",
    "[a, [b]]",
    "{}",
    "{a: 1}",
    "{type: 3}",
    "{rows: 1}",
    "'",
]


@given(st.lists(st.tuples(st.sampled_from(OPTIONS), st.sampled_from(VALUES)), max_size=4))
def test_random_overrides_return_a_spec_or_a_located_error(overrides):
    for count in range(len(overrides) + 1):
        try:
            spec = load_text(BASE_SPEC, *(f"{key}={value}" for key, value in overrides[:count]))
        except RnnbuildError as error:
            assert str(error).startswith(("--set", "here/spec.yaml"))
        else:
            assert load_spec(spec.dump_resolved()).dump_resolved() == spec.dump_resolved()


def test_help_and_errors_do_not_import_tensorflow():
    write_file("bad.yaml", "data: {train: d.csv, tokns: chars}")
    write_file("d.csv", "a,y\n1,b\noops,c\n2,c\n")
    write_file("bad_data.yaml", "data: {train: d.csv, target: y, window: 1}")
    output = run_in_subprocess(
        """
        from click.testing import CliRunner
        from rnnbuild.cli import cli
        for arguments in (["--help"], ["fit", "bad.yaml"], ["fit", "bad_data.yaml"]):
            print(CliRunner().invoke(cli, arguments, catch_exceptions=False).output)
        """,
        without=("tensorflow", "keras"),
    )
    assert "export" in output and "Did you mean 'tokens'?" in output and "d.csv:3" in output
