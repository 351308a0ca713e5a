"""Pretrained vectors for words that are not in the training split."""

import numpy as np
import pytest

import rnnbuild
from rnnbuild.data.dataset import load_dataset
from rnnbuild.spec import load_spec
from rnnbuild.training.setup import prepare_training
from tests.support.synthetic_data import write_file


def write_polar_words():
    """Return the `data` section. The words that decide the test labels occur only in the vector file."""
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abdefgiklmnoprstu"), 7)) for _ in range(320)]
    vectors = rng.normal(0, 0.2, (len(words), 16))
    vectors[20:, :4] += np.where(np.arange(300) % 2, 1, -1)[:, None]
    write_file(
        "vectors.txt", "".join(f"{word} {' '.join(map(str, row))}\n" for word, row in zip(words, vectors, strict=True))
    )
    for path, indices in (("train.txt", rng.integers(20, 220, 600)), ("test.txt", range(220, 320))):
        write_file(path, "".join(f"{'ab'[i % 2]} {' '.join(rng.choice(words[:20], 2))} {words[i]}\n" for i in indices))
    return {"train": "train.txt", "test": "test.txt"}


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("spelling", [False, True])
def test_words_outside_training_are_classified_by_their_vectors(trainable, spelling):
    model = {"units": 16, "embedding": {"vectors": "vectors.txt", "trainable": trainable}}
    run = rnnbuild.fit({"data": write_polar_words() | {"spelling": spelling}, "model": model}, quiet=True)
    accuracy = run.metrics["scores"]["test"]["metrics"]["accuracy"]
    assert accuracy >= 0.9
    assert rnnbuild.load(run.path).evaluate()["metrics"]["accuracy"] == accuracy
    if trainable and spelling:
        run.export("export", saved_model=True, tflite=True)
        for path in ("export/saved_model", "export/model.tflite"):
            assert rnnbuild.load(path).evaluate("test.txt")["metrics"]["accuracy"] == accuracy


def make_spec(head="classify", **data):
    entries = ["First", "new_york/ny", "first", "café", "x", "third", "held", "rare"]
    write_file("vectors.txt", "".join(f"{word} {index} 1\n" for index, word in enumerate(entries)) + "truncated 1")
    if head == "tag":
        files = {
            "train": write_file("train.conll", "x A\nrare B\n\nx A\n"),
            "test": write_file("test.conll", "held A\nzx B\n"),
        }
    else:
        files = {"train": write_file("train.txt", "a x x\nb x rare\n"), "test": write_file("test.txt", "a held zx\n")}
    data = files | {"validation": 0, "min_count": 2} | data
    return load_spec({"data": data, "model": {"head": head, "embedding": {"vectors": "vectors.txt"}}})


@pytest.mark.parametrize("head", ["classify", "tag"])
@pytest.mark.parametrize("limit", [4, 6, 100])
def test_vocabulary_adds_rare_training_words_before_file_words(head, limit):
    setup = prepare_training(make_spec(head, vocabulary=limit, spelling=True))
    expected = ["", "<unk>", "x", "rare", "first", "café", "third", "held"][:limit]
    assert setup.config.encoding.tokenizer.vocabulary == expected
    table = setup.build_network().tokens.embedding.numpy()
    assert table[2:, 0].tolist() == [4, 7, 2, 3, 5, 6][: limit - 2]
    reloaded = load_dataset(setup.spec, setup.config.encoding)
    for name, examples in setup.dataset.splits.items():
        assert examples.inputs.flatten().tolist() == reloaded.splits[name].inputs.flatten().tolist()


def test_an_added_word_matches_with_a_combining_accent():
    tokenizer = prepare_training(make_spec()).config.encoding.tokenizer
    assert tokenizer.encode("Cafe\u0301") == [tokenizer.vocabulary.index("café")]


def test_a_reused_dataset_is_not_modified():
    spec = make_spec()
    dataset = load_dataset(spec)
    notes = list(dataset.warnings)
    assert (
        prepare_training(spec, dataset).compute_fingerprint() == prepare_training(spec, dataset).compute_fingerprint()
    )
    assert dataset.encoding.tokenizer.vocabulary == ["", "<unk>", "x"] and dataset.warnings == notes


def test_a_language_model_predicts_only_training_words():
    assert prepare_training(make_spec("language")).config.encoding.tokenizer.vocabulary == ["", "<unk>", "\n", "x"]
