"""A file in another format than the training data gives correct predictions, a warning or an error."""

import json

import numpy as np
import polars as pl
import pytest

import rnnbuild
from rnnbuild import RnnbuildError
from rnnbuild.data.dataset import load_dataset
from rnnbuild.spec import load_spec
from tests.support import synthetic_data
from tests.support.predictions import drop_origins
from tests.support.synthetic_data import write_file

TEXTS = ["café good", "bad film"]


def fit_tiny_model(data, **model):
    return rnnbuild.fit({"data": data, "model": {"units": 4} | model, "train": {"epochs": 1}}, "run", quiet=True)


def write_reviews(header="text,label\n", encoding="utf-8"):
    return write_file(
        "d.csv",
        (header + "".join(f"{TEXTS[n % 2]} {n},{['1', '01', '1.0'][n % 3]}\n" for n in range(30))).encode(encoding),
    )


def test_text_tables_are_read_with_overrides_and_report_problems(command, caplog):
    run = fit_tiny_model(
        {"train": write_reviews(encoding="cp1252"), "text": "text", "target": "label", "encoding": "cp1252"}
    )
    expected = run.predict(TEXTS)
    assert list(expected[0]["probabilities"]) == ["01", "1", "1.0"]
    write_file("new.txt", "label\ttext\n1\tcafé good\n1\tbad film\n")
    printed = command("predict", "run", "--data", "new.txt", "--set", "data.encoding=utf-8")
    assert drop_origins(map(json.loads, printed.splitlines())) == expected
    assert "accepts only" in command("predict", "run", "--set", "model.units=3", fails=True)
    assert "has no effect" in command("predict", "run", "--set", "data.decimal=,", fails=True)

    for row in ("bad film,text", "nice text here,web"):
        with pytest.raises(RnnbuildError, match="has no column 'text'"):
            run.predict(write_file("new.csv", "\n".join(["review,source", *["so so,web"] * 20, row, "fine,web"])))
    with pytest.raises(RnnbuildError, match="contains no data"):
        run.predict(write_file("empty.txt", "\n"))
    with pytest.raises(RnnbuildError, match="half a character"):
        run.predict(["cut \ud83d"])
    run.evaluate(write_file("new.csv", 'Export\ntext,label\n"opens,1\nswallowed,01\ncloses",1\nfine,01\nfine,ONE\n'))
    for note in ("new.csv:2: the table starts here", "new.csv:3: quotes make one field of 3", "the label 'ONE'"):
        assert note in caplog.text


def test_a_header_overrides_the_order_of_explicit_columns():
    run = fit_tiny_model({"train": write_reviews(""), "columns": ["text", "label"], "text": "text", "target": "label"})
    assert drop_origins(run.predict(write_file("new.csv", "Label,Text\n1,café good\n1,bad film\n"))) == run.predict(
        TEXTS
    )
    for content in ("café good\nbad film\n", "text\ncafé good\nbad film", "id,text\n1,café good\n2,bad film"):
        assert drop_origins(run.predict(write_file("new.csv", content))) == run.predict(TEXTS)


def test_invalid_python_inputs_are_rejected_and_not_iterated(tmp_path, command):
    run = fit_tiny_model({"train": write_reviews(), "text": "text", "target": "label"})
    table = pl.DataFrame({"id": [1, 2], "text": TEXTS})
    assert run.predict(table["text"]) == run.predict(iter(TEXTS)) == run.predict(TEXTS)
    for invalid_input, message in (
        (table, "column of texts"),
        (None, "a list"),
        ("good film " * 40, "put it in a list"),
    ):
        with pytest.raises(RnnbuildError, match=message):
            run.predict(invalid_input)
    with pytest.raises(RnnbuildError, match="the path of a file"):
        run.evaluate(table)
    assert "a glob" in command("predict", "run", "--data", "d.csv", "--data", "d.csv", fails=True)


def test_a_dataframe_is_read_by_column_name(tmp_path):
    run = fit_tiny_model(synthetic_data.write_log(tmp_path) | {"target": "hot", "features": ["a", "mode"], "window": 2})
    table = pl.DataFrame({"Mo de": ["run", "idle"], "other": [1, 2], "A": [0.5, -1]})
    assert drop_origins(run.predict([table])) == run.predict([[[0.5, "run"], [-1, "idle"]]])
    with pytest.raises(RnnbuildError, match="Series 1 has no column 'a'"):
        run.predict([table.drop("A")])
    with pytest.raises(RnnbuildError, match="is one series"):
        run.predict(np.zeros((8, 2)))


def test_a_model_of_labelled_lines_accepts_a_table(tmp_path, caplog):
    run = fit_tiny_model(synthetic_data.write_texts(tmp_path))
    assert drop_origins(run.predict(write_file("new.csv", "id,text\n1,café good\n2,bad film\n"))) == run.predict(TEXTS)
    assert drop_origins(run.predict(write_file("new.tsv", "pos\tcafé good\nneg\tbad film\n"))) == run.predict(TEXTS)
    assert len(run.predict(write_file("new.csv", "good film, really\nawful plot\nbad, boring\n"))) == 3
    assert "new.tsv is read as a label and then a text" in caplog.text
    with pytest.raises(RnnbuildError, match="has no column 'text'"):
        run.predict(write_file("new.csv", "id,review\n1,café good\n2,bad film\n"))


def test_a_tagger_distinguishes_sentences_from_columns(tmp_path):
    run = fit_tiny_model(synthetic_data.write_conll(tmp_path), head="tag")
    for content, lengths in (
        ("The film is good.\n\nThe food is bad.\n", [5, 5]),
        ("这部电影很好\n菜很难吃\n", [6, 4]),
        ("Jo lives in Paris\nAl works in Rome\n\nEd sings in Oslo\n", [4, 4, 4]),
        ("The _ _\nfilm _ _\nis _ _\n\n" * 3, [3, 3, 3]),
        ("1\tJo lives in Paris\n2\tAl in Rome\n", [5, 4]),
        ("The\nfilm\n\nIt\n", [2, 1]),
        ("The DT\nfilm NN\n\nIt PRP\nis VBZ\n", [2, 2]),
    ):
        assert [len(prediction["tokens"]) for prediction in run.predict(write_file("new.txt", content))] == lengths


def test_a_category_matches_in_any_unicode_normal_form():
    rows = "".join(f"{['café', 'tea'][n % 2]},{'ab'[n // 4 % 2]}\n" for n in range(40))
    run = fit_tiny_model({"train": write_file("d.csv", f"drink,y\n{rows}"), "target": "y", "window": 2})
    assert run.predict([[["cafe\u0301"]]]) == run.predict([[["caf\u00e9"]]]) != run.predict([[["other"]]])


def load_forecast(header, rows):
    data = {"train": write_file("d.csv", "\n".join([header, *rows])), "window": 3, "validation": 0}
    return load_dataset(load_spec({"data": data, "model": {"head": "forecast"}}))


def test_descending_repeated_and_empty_rows_are_handled():
    by_year = load_forecast("Year,*,^a$", (f"{2020 - n},{n % 3},{n % 4}.5" for n in range(20)))
    assert by_year.spec.data.time == "Year" and by_year.splits["train"].inputs.values[0].tolist() == [1, 3.5]
    repeated = load_forecast("time,v", (f"{min(n, 28)},{n % 3}" for n in range(30)))
    assert "1 rows have the time of the row before, and replace it." in repeated.warnings
    assert "1 runs of empty rows were skipped." in load_forecast("v", [*"31415", "", *"92653"]).warnings
