import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

import rnnbuild
from rnnbuild.spec import load_spec
from tests.support import synthetic_data
from tests.support.model_catalog import CUSTOM_CELLS

SPECS = Path(__file__).parents[2] / "specs"


def parse_json_lines(printed):
    return [json.loads(line) for line in printed.splitlines()]


def write_spec(name, **sections):
    return synthetic_data.write_file(name, yaml.safe_dump({"train": {"epochs": 1}, "model": {"units": 4}} | sections))


def test_a_built_wheel_trains_and_exports():
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", Path("dist").absolute()]
    subprocess.run(build, cwd=SPECS.parent, check=True, capture_output=True)
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        wheel.extractall("installed")

    def run_installed(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "rnnbuild", *arguments], capture_output=True, text=True, check=True, env=environment
        )

    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    environment["PYTHONPATH"] = str(Path("installed").absolute())
    for name in ("vowels", "shakespeare", "tang_poems"):
        run_installed("init", "--example", name)
        assert Path(load_spec(f"{name}.yaml").data.train).with_name("README.md").exists()
    fitted = run_installed("fit", "vowels.yaml")
    assert "baseline" in fitted.stdout and "Next: rnnbuild export" in fitted.stdout
    assert all(line.startswith(("epoch", "Examples")) for line in fitted.stderr.splitlines())
    exported = run_installed("export", "--tflite", "--c")
    assert "model.tflite" in exported.stdout and exported.stderr == ""
    report = rnnbuild.load().evaluate()
    assert report["examples"] == 370 and report["metrics"]["accuracy"] > 0.95


@pytest.mark.parametrize("spec", sorted(SPECS.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_examples_are_copied_with_their_attribution_and_train(spec, command):
    assert command("init", "--example", spec.stem) == spec.read_text("utf-8") and list(Path().glob("data/*/README.md"))
    assert "Saved runs" in command("fit", spec.name, "--set", "train.max_minutes=0.001", "--set", "model.units=8")


def test_an_example_overwrites_nothing(command):
    assert "'vowels'" in command("init", "--example", "vowel", fails=True)
    assert "--example" in command("init", fails=True)
    synthetic_data.write_file("own_cell.py", "user code")
    assert "is not the example's" in command("init", "--example", "own_cell", fails=True)
    assert [path.name for path in Path().iterdir()] == ["own_cell.py"]
    for _ in range(2):
        command("init", "--example", "vowels")
    command("init", "--example", "vowels", "--out", "there/")
    assert Path("vowels-2.yaml").exists() and Path("there/vowels.yaml").exists() and Path("there/data").is_dir()


def test_predict_reads_text_from_files_and_standard_input(command, tmp_path):
    command("fit", write_spec("s.yaml", data=synthetic_data.write_texts(tmp_path)))
    expected = parse_json_lines(command("predict", stdin="\ufeffGood film\r\nbad 好\n"))
    assert len(expected) == 2 and set(expected[0]["probabilities"]) == {"pos", "neg", "01"}
    for content in ("Good film\nbad 好\n", "neg Good film\npos bad 好\n"):
        assert (
            parse_json_lines(command("predict", "s.yaml", "--data", synthetic_data.write_file("new.txt", content)))
            == expected
        )
    assert len(parse_json_lines(command("predict", stdin="a\n\nb\n"))) == 3
    assert "UTF-8" in command("predict", stdin=b"\xff\n", fails=True)
    assert "Only a language model" in command("sample", fails=True)
    assert json.loads(command("evaluate", "--json"))["examples"] == 12
    assert "precision" in command("evaluate")


def test_predict_reads_windows_without_targets_in_any_column_order(command):
    rows = [(n % 5, n % 3, "pqrs"[n // 20], "ab"[n // 10 % 2]) for n in range(80)]
    synthetic_data.write_file(
        "d.csv", "x,y,who,label\n" + "".join(f"{x},{y},{who},{label}\n" for x, y, who, label in rows)
    )
    command("fit", write_spec("s.yaml", data={"train": "d.csv", "target": "label", "group": "who", "window": 10}))
    synthetic_data.write_file("new.csv", "Who;Y;X\n" + "".join(f"{who};{y};{x}\n" for x, y, who, _ in rows))
    predictions = parse_json_lines(command("predict", "--data", "new.csv"))
    assert predictions == parse_json_lines(command("predict", "--data", "d.csv"))
    assert [(prediction["group"], prediction["rows"]) for prediction in predictions[2:4]] == [
        ("p", [11, 20]),
        ("q", [21, 30]),
    ]
    assert set(json.loads(command("evaluate", "--data", "d.csv", "--json"))["by_group"]) == set("pqrs")
    assert "--data" in command("predict", fails=True)
    assert "has no column 'label'" in command("evaluate", "--data", "new.csv", fails=True)
    synthetic_data.write_file("d.csv", Path("d.csv").read_text() + "1,1,s,b\n")
    assert "has changed" in command("evaluate", fails=True)


def test_a_language_model_samples_and_scores(command, tmp_path):
    command(
        "fit",
        write_spec(
            "s.yaml",
            data=synthetic_data.write_corpus(tmp_path) | {"tokens": "chars"},
            model={"units": 4, "head": "language"},
        ),
    )
    text = command("sample", "--prompt", "the", "--length", "20", "--top-k", "3", "--seed", "1")
    assert text.startswith("the") and len(text) == 24
    assert [set(line) for line in parse_json_lines(command("score", stdin="the cat\n\n"))] == [
        {"text", "log_probability", "perplexity"}
    ] * 2
    assert "top_p" in command("sample", "--top-p", "2", fails=True)


def test_runs_are_found_never_overwritten_and_execute_no_cell_source(command, tmp_path):
    assert "rnnbuild fit" in command("evaluate", fails=True)
    shutil.copy(CUSTOM_CELLS, "custom.py")
    data = synthetic_data.write_series(tmp_path)
    command("fit", write_spec("custom.yaml", data=data, model={"cell": "custom.py:minimal_gated", "units": 3}))
    command("fit", write_spec("other.yaml", data=data), "--set", "model.units=5")
    Path("custom.py").write_text("raise SystemExit('this ran')")
    assert (rnnbuild.load().spec.model.units, rnnbuild.load("custom.yaml").spec.model.units) == (5, 3)
    assert "accuracy" in command("evaluate", "custom.yaml")

    run = rnnbuild.load().path
    assert "already exists" in command("fit", "other.yaml", "--out", run, fails=True)
    assert "is not a run" in command("evaluate", "runs", fails=True)


def test_check_reports_splits_labels_layers_and_findings(command, tmp_path):
    printed = command("check", write_spec("s.yaml", data=synthetic_data.write_texts(tmp_path) | {"max_length": 4}))
    assert all(word in printed for word in ("validation", "unknown tokens", "neg", "recurrent_1", "truncated"))


def write_lines(name, header, rows):
    return synthetic_data.write_file(name, "\n".join([header, *rows]).strip())


@pytest.mark.parametrize(
    ("write_data", "head", "data"),
    [
        (lambda directory: synthetic_data.write_texts(directory)["train"], "classify", {"format": "labelled"}),
        (lambda directory: synthetic_data.write_series(directory)["train"], "classify", {"format": "ts"}),
        (lambda directory: synthetic_data.write_series(directory, regress=True)["train"], "regress", {"format": "ts"}),
        (
            lambda directory: shutil.move(synthetic_data.write_conll(directory)["train"], "tags.txt"),
            "tag",
            {"format": "conll"},
        ),
        (
            lambda directory: shutil.move(synthetic_data.write_conll(directory)["train"], "tags.tsv"),
            "tag",
            {"format": "conll"},
        ),
        (
            lambda directory: write_lines(
                "d.csv", "message,spam", (f"a fine film {n},{['ham', 'spam'][n % 2]}" for n in range(50))
            ),
            "classify",
            {"text": "message", "target": "spam"},
        ),
        (lambda directory: synthetic_data.write_corpus(directory)["train"], "language", {"tokens": "spaces"}),
        (
            lambda directory: write_lines("d.txt", "", (f"{n % 5},{n:02} a fine film" for n in range(99))),
            "regress",
            {"format": "labelled"},
        ),
        (lambda directory: synthetic_data.write_log(directory)["train"], "forecast", {"time": "time"}),
        (
            lambda directory: write_lines("d.csv", "text,label", (f"a fine film {n},{n % 77}" for n in range(400))),
            "classify",
            {},
        ),
        (
            lambda directory: write_lines("d.csv", "", (f"2020-01-{n:02},0.{n}" for n in range(1, 31))),
            "forecast",
            {"time": "column_1"},
        ),
        (
            lambda directory: write_lines(
                "d.csv", "x,code,activity", (f"{n * 7 % 99},{n // 50 % 2},{'ab'[n // 50 % 2]}" for n in range(400))
            ),
            "classify",
            {"features": ["x"]},
        ),
        (
            lambda directory: write_lines("d.csv", "id;no;Review", (f"{n};{n % 2};a fine film {n}" for n in range(50))),
            "classify",
            {"text": "Review", "target": "no"},
        ),
        (
            lambda directory: write_lines("d.csv", "", (f"{'ab'[n % 2]},a fine film {n}" for n in range(50))),
            "classify",
            {"text": "column_2"},
        ),
        (
            lambda directory: write_lines("d.txt", "", (f"{n} {n * 7 % 99} {n // 100 % 2}" for n in range(900))),
            "classify",
            {"target": "column_3", "window": 45},
        ),
        (
            lambda directory: write_lines(
                "d.csv", "user_id,x,label", (f"u{n // 9},{n * 7 % 99},{'ab'[n // 9 % 2]}" for n in range(270))
            ),
            "classify",
            {"group": "user_id"},
        ),
        (
            lambda directory: (
                [synthetic_data.write_file(f"set/{c}/{n}.txt", f"{c} {n}") for c in "ab" for n in range(9)] and "set"
            ),
            "classify",
            {"format": "folders"},
        ),
    ],
)
def test_init_writes_a_spec_that_runs(write_data, head, data, command, tmp_path):
    printed = command("init", write_data(tmp_path), "--out", "s.yaml")
    assert printed == Path("s.yaml").read_text()
    spec = yaml.safe_load(printed)
    assert head in str(spec["model"]["head"]) and data.items() <= spec["data"].items()
    assert "Saved" in command("fit", "s.yaml", "--set", "train.epochs=1", "--set", "model.units=4")


def test_init_finds_sibling_files_and_names_required_options(command):
    for split in ("train", "dev", "test"):
        synthetic_data.write_file(
            f"q_{split}.txt", "".join(f"{'ab'[n % 2]} café {n}\n" for n in range(20)).encode("latin-1")
        )
    assert "--encoding" in command("init", "q_train.txt", fails=True)
    data = yaml.safe_load(command("init", "q_train.txt", "--encoding", "latin-1"))["data"]
    assert (data["validation"], data["test"]) == ("q_dev.txt", "q_test.txt")
    assert "already exists" in command("init", "q_train.txt", "--out", "q_train.yaml", fails=True)
    write_lines("d.csv", "text,mood,topic", (f"a fine film {n},{'ab'[n % 2]},{'xyz'[n % 3]}" for n in range(50)))
    assert "'mood', 'topic' with --target" in command("init", "d.csv", fails=True)
    assert "target: topic" in command("init", "d.csv", "--target", "topic")


def test_init_requires_a_time_format_and_skips_a_test_file_without_targets(command):
    write_lines("d.csv", 'Timestamp,"Temp, C"', (f"week {n + 10} of 2024 (1),{n * 7 % 11}.5" for n in range(40)))
    assert "--time-format" in command("init", "d.csv", fails=True)
    printed = command(
        "init", "d.csv", "--time-format", "week %W of %Y (%w)", "--time", "timestamp", "--target", "Temp, C"
    )
    assert yaml.safe_load(printed)["data"]["target"] == "Temp, C"
    write_lines("train.csv", "text,label", (f"a fine film {n},{n % 2}" for n in range(50)))
    write_lines("test.csv", "text", (f"a fine film {n}" for n in range(50)))
    printed = command("init", "train.csv")
    assert "test" not in yaml.safe_load(printed)["data"] and "test.csv has no column 'label'" in printed
