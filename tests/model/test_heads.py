"""Each head learns its task, and its metrics match independent references."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import rnnbuild
from rnnbuild.data.text.bio_tags import extract_spans
from rnnbuild.inference import batching
from rnnbuild.inference.sampling import SamplingOptions, sample_token
from rnnbuild.layers.crf import Crf
from rnnbuild.layers.losses import compute_losses, compute_token_losses, compute_training_losses
from rnnbuild.model.layers import CrfConfig
from tests.support import synthetic_data
from tests.support.assertions import assert_close, perturb_weights

BIO = ["O", "B-X", "I-X", "B-Y", "I-Y"]
BIOES = [*BIO, "E-X", "S-X", "E-Y", "S-Y"]


def fit_head(data, head, **train):
    return rnnbuild.fit({"data": data, "model": {"head": head, "units": 24}, "train": train}, quiet=True)


def test_classification_metrics_match_predictions(tmp_path):
    run = fit_head(synthetic_data.write_texts(tmp_path), "classify")
    clues = ["Good", "GOOD", "bad", "ΝΕΡΟ", "Good", "bad"]
    predicted = [prediction["label"] for prediction in run.predict([f"the {clue} film" for clue in clues])]
    assert predicted == ["pos", "pos", "neg", "01", "pos", "neg"]
    labels = ["pos", "pos", "neg", "01", "neg", "unheard"]
    report = run.evaluate(
        synthetic_data.write_file("t.txt", "".join(f"{a} the {b} film\n" for a, b in zip(labels, clues, strict=True)))
    )
    assert report["metrics"] == pytest.approx({"accuracy": 4 / 6, "macro_f1": (0.8 + 0.5 + 1 + 0) / 4})
    assert report["by_class"]["pos"] == pytest.approx({"precision": 2 / 3, "recall": 1, "f1": 0.8, "examples": 2})
    empty, _ = run.predict(["", "a long text " * 20])
    assert sum(empty["probabilities"].values()) == pytest.approx(1)


def test_multi_label_predictions():
    rows = (
        f"{'red ' * (n % 2)}thing {'big' * (n // 2 % 2)} {n},{['no', 'Yes'][n % 2]},{n // 2 % 2}\n" for n in range(200)
    )
    run = fit_head(
        {
            "train": synthetic_data.write_file("d.csv", "t,red,big\n" + "".join(rows)),
            "text": "t",
            "target": ["red", "big"],
        },
        "classify",
    )
    assert [a["labels"] for a in run.predict(["red thing big", "thing", "thing big"])] == [["red", "big"], [], ["big"]]


def test_regression_predicts_in_data_units(tmp_path):
    run = fit_head(
        synthetic_data.write_series(tmp_path, 300, regress=True), {"type": "regress", "pool": "mean"}, epochs=40
    )
    (prediction,) = run.predict([[[2, 0, 101_000]] * 20])
    assert prediction["values"] == pytest.approx([520], abs=2)
    scores = run.metrics["scores"]["validation"]
    assert scores["metrics"]["mae"] <= scores["metrics"]["rmse"] < scores["baseline"]["rmse"] / 4


def test_default_forecast_beats_last_value_baseline(tmp_path):
    data = synthetic_data.write_log(tmp_path, 1000) | {"target": ["a", "b"], "features": ["mode"]}
    run = rnnbuild.fit({"data": data, "model": {"head": {"type": "forecast", "horizon": 4}}}, quiet=True)
    scores = run.metrics["scores"]["validation"]
    assert scores["metrics"]["scaled_mse"] < scores["baseline"]["scaled_mse"] / 10
    (prediction,) = run.predict(data["train"])
    time = np.arange(1000, 1004)
    assert (prediction["columns"], prediction["rows"][1]) == (["a", "b"], 1000)
    assert (
        np.abs(prediction["values"] - np.stack([np.sin(time / 4), 101_000 + 300 * np.cos(time / 7)], 1)) < [0.2, 40]
    ).all()


@pytest.mark.parametrize("crf", [True, False])
def test_tagger_uses_spelling_and_ignores_batch_size(crf, tmp_path, monkeypatch):
    data = synthetic_data.write_conll(tmp_path, 200)
    run = fit_head(data, {"type": "tag", "crf": crf}, epochs=25)
    tagged, short = run.predict(["Zyx Qwv of zwizzing zwizz", ["Zyx"]])
    assert tagged == {
        "tokens": ["Zyx", "Qwv", "of", "zwizzing", "zwizz"],
        "tags": ["B-NAME", "I-NAME", "O", "B-VERB", "O"],
    }
    assert short["tags"] == ["B-NAME"] and run.predict([""]) == [{"tokens": [], "tags": []}]
    examples = run._read_examples(data["train"], with_targets=True)
    engine = run.load_keras_engine()
    in_bulk, loss = engine.predict(examples)
    monkeypatch.setattr(batching, "MAX_BATCH_FLOATS", 1)
    one_by_one, same_loss = engine.predict(examples)
    assert (in_bulk.values == one_by_one.values).all() and loss == pytest.approx(same_loss, abs=1e-5)
    true = [line.split()[1] for line in Path(data["train"]).read_text("utf-8").splitlines() if line]
    predicted = [tag for prediction in run.predict(data["train"]) for tag in prediction["tags"]]
    metrics = engine.evaluate(examples, in_bulk)["metrics"]
    assert metrics == run.evaluate(data["train"])["metrics"] and metrics["accuracy"] == np.equal(predicted, true).mean()


@pytest.mark.parametrize("seed", range(5))
def test_crf_matches_exhaustive_search(seed):
    crf, lengths = perturb_weights(Crf(CrfConfig("crf", ["a", "b", "c"])), seed, 1.0), [4, 1, 3]
    random, transitions = np.random.default_rng(seed), crf.transitions
    scores, tags = (
        tf.constant(2 * random.normal(size=(3, 4, 3)), tf.float32),
        random.integers(3, size=(3, 4), dtype=np.int32),
    )

    def score_paths(row, paths):
        bounded = np.pad(paths, ((0, 0), (1, 1)), constant_values=3)
        emitted = tf.reduce_sum(tf.one_hot(paths, 3) * scores[row, : paths.shape[1]], (1, 2))
        return emitted + tf.reduce_sum(
            tf.gather_nd(transitions.value, np.stack([bounded[:, :-1], bounded[:, 1:]], -1)), 1
        )

    all_paths = [np.array(list(itertools.product(range(3), repeat=length))) for length in lengths]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(scores)
        actual = crf.compute_log_likelihood(scores, tags, tf.constant(lengths))
        expected = tf.stack(
            [
                score_paths(n, tags[n : n + 1, : lengths[n]])[0] - tf.reduce_logsumexp(score_paths(n, all_paths[n]))
                for n in range(3)
            ]
        )
    assert_close(actual, expected, 1e-5)
    for source in (scores, transitions):
        assert_close(*(tf.convert_to_tensor(tape.gradient(side, source)) for side in (actual, expected)))
    best = crf.decode_viterbi(scores, tf.sequence_mask(lengths)).numpy()
    for row, paths in enumerate(all_paths):
        assert best[row, : lengths[row]].tolist() == paths[np.argmax(score_paths(row, paths))].tolist()


@pytest.mark.parametrize("tags", [BIO, BIOES])
def test_crf_decodes_only_valid_sequences(tags):
    scores = 30 * np.random.default_rng(0).normal(size=(200, 6, len(tags))).astype(np.float32)
    for path in Crf(CrfConfig("crf", tags)).decode_viterbi(tf.constant(scores), None).numpy():
        names = [tags[tag] for tag in path]
        for before, after in zip(["O", *names], [*names, "O"], strict=True):
            continues = after[0] in "IE"
            assert not continues or (before[0] in "BI" and before[2:] == after[2:])
            assert tags is BIO or continues == (before[0] in "BI")


@given(st.lists(st.lists(st.sampled_from(BIOES), min_size=1, max_size=8), min_size=1, max_size=3))
def test_spans_match_conlleval_definition(sentences):
    """A span runs from a start to the next end, and both are decided by a pair of neighbouring tags."""

    def is_boundary(before, after):
        return before[0] in "ESO" or after[0] in "BSO" or before[2:] != after[2:]

    expected, offset = set(), 0
    for tags in sentences:
        boundaries = [n for n, pair in enumerate(zip(["O", *tags], [*tags, "O"], strict=True)) if is_boundary(*pair)]
        expected |= {(offset + a, offset + b, tags[a][2:]) for a, b in itertools.pairwise(boundaries) if tags[a] != "O"}
        offset += len(tags)
    assert extract_spans(sum(sentences, []), [n == 0 for tags in sentences for n in range(len(tags))]) == expected  # noqa: RUF017


@pytest.mark.parametrize("head", [{"tied": True, "sampled": True}, {"tied": False, "sampled": False}])
def test_language_model_scores_and_samples(head, tmp_path):
    """A line has 8 tokens, and the windows have 3, so only a carried state can learn it."""
    data = synthetic_data.write_corpus(tmp_path, 300) | {"window": 3}
    run = fit_head(data, {"type": "language"} | head, epochs=15, batch_size=16, learning_rate=0.02)
    assert run.evaluate()["metrics"]["loss"] == pytest.approx(math.log(6) / 8, abs=0.04)
    right, wrong, unfinished = run.score(["the cat sat on the mat .", "the mat sat on the cat .", "the cat sat"])
    assert right["log_probability"] == pytest.approx(-math.log(6), abs=0.7)
    assert right["perplexity"] == pytest.approx(math.exp(-right["log_probability"] / 8))
    assert max(wrong["log_probability"], unfinished["log_probability"]) < right["log_probability"] - 3
    assert run.sample("the dog ran", length=5, temperature=0) == "the dog ran on the mat.\n"
    text = run.sample(length=300, seed=1)
    assert text == run.sample(length=300, seed=1) != run.sample(length=300, seed=2)
    assert "unk" not in text and "cat" in text and "dog" in text


def test_sampled_softmax_estimates_exact_loss():
    words = np.random.default_rng(0).permutation(6000)
    data = {"train": synthetic_data.write_file("d.txt", " ".join(f"w{word}" for word in words)), "validation": 0}
    run = rnnbuild.fit(
        {"data": data, "model": {"head": "language", "units": 4, "dropout": 0}, "train": {"epochs": 1}}, quiet=True
    )
    batch = run._read_examples(data["train"], with_targets=True).get_batch(np.arange(2))
    encoded = perturb_weights(run.model, size=0.5).encode(tf.constant(batch.inputs), None)
    estimates = [np.mean(compute_training_losses(run.model, encoded, batch)[0]) for _ in range(20)]
    assert np.std(estimates) > 1e-3
    assert np.mean(estimates) == pytest.approx(
        np.mean(compute_losses(run.model, run.model.decode(encoded), batch)[0]), abs=0.03
    )


def test_token_losses_match_tensorflow():
    random = np.random.default_rng(0)
    scores, targets = (
        tf.constant(40 * random.normal(size=(3, 4, 9)), tf.float32),
        random.integers(9, size=(3, 4), dtype=np.int32),
    )
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(scores)
        actual, expected = (
            compute_token_losses(scores, targets) ** 2,
            tf.nn.sparse_softmax_cross_entropy_with_logits(targets, scores) ** 2,
        )
    assert_close(actual, expected, 1e-6)
    assert_close(tape.gradient(actual, scores), tape.gradient(expected, scores), 1e-5)


@pytest.mark.parametrize(
    ("options", "frequencies"),
    [
        ({}, [0.1, 0.6, 0.3]),
        ({"temperature": 0.5}, np.array([1, 36, 9]) / 46),
        ({"temperature": 0}, [0, 1, 0]),
        ({"top_k": 2}, [0, 2 / 3, 1 / 3]),
        ({"top_p": 0.5}, [0, 1, 0]),
        ({"top_p": 0.7}, [0, 2 / 3, 1 / 3]),
    ],
)
def test_token_sampling_frequencies(options, frequencies):
    random, sampling = np.random.default_rng(0), SamplingOptions(**options)
    tokens = [sample_token(np.log([50, 50, 0.1, 0.6, 0.3]), sampling, random) for _ in range(3000)]
    assert np.bincount(tokens, minlength=5) / 3000 == pytest.approx([0, 0, *frequencies], abs=0.03)
