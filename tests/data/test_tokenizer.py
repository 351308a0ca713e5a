"""Python and TensorFlow turn text into the same ids."""

import re
import unicodedata
from functools import cache

import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from rnnbuild.data.text.tokenizer import Tokenizer
from rnnbuild.data.text.unicode import format_next_token
from rnnbuild.data.text.vocabulary import encode_all, encode_batch, learn_tokenizer
from rnnbuild.export.formats.tf_tokenizer import TfTokenizer
from rnnbuild.spec import Spec

CORPUS = ["Good film! äpfel ệ 한 が ᾧ дом νερο οδος 好看 walking talking barking re-do redo retry 12 a\n"] * 3
DECOMPOSED = unicodedata.normalize("NFD", CORPUS[0] + "ÄPFEL Ệx")
EDGE_CHARACTERS = "aAgGoodÄДΝΣςİßǅ好看の😀\ufe0f\u0301\u0308\u0323\u0302か\u3099\u1112\u1161\u11ab"
EDGE_CHARACTERS += " \u00a0\u3000\u200b\t\n\r\0!'-_<>unk1\\][^ingre\u00ad\u200d\U000e0041"
INVISIBLE = "\u00ad\u200b\u200c\u200d\u200e\u202a\u2060\ufe0f\ufeff\U000e0041"


@cache
def get_tokenizers(kind, head="classify", lowercase=True, spelling=False):
    data = {"train": "d", "tokens": kind, "lowercase": lowercase, "vocabulary": 90, "min_count": 1}
    spec = Spec.model_validate({"data": data | {"spelling": spelling or head == "tag"}, "model": {"head": head}})
    tokenizer = learn_tokenizer(CORPUS[0].split() if head == "tag" else CORPUS, spec)
    return tokenizer, TfTokenizer(tokenizer)


@pytest.mark.parametrize(
    ("kind", "text", "tokens"),
    [
        ("words", "Good film!! don't", ["good", "film", "!", "!", "don", "'", "t"]),
        ("words", "ÄPFEL ДОМ ΝΕΡΟ ΟΔΟΣ οδος", ["äpfel", "дом", "νερο", "οδοσ", "οδοσ"]),
        ("words", "很好看，abc好 हिन्दी", ["很", "好", "看", "，", "abc", "好", "हिन्दी"]),
        ("words", "a\u00a0b😀c <unk>", ["a", "b", "😀", "c", "<unk>"]),
        ("spaces", " do  n't\u3000go! ", ["do", "n't", "go!"]),
        ("chars", "A b<unk>", ["a", " ", "b", "<unk>"]),
    ],
)
def test_tokenize_splits_text(kind, text, tokens):
    assert get_tokenizers(kind)[0].tokenize(text) == tokens


@pytest.mark.parametrize(
    "options",
    [
        ("words",),
        ("chars",),
        ("spaces", "classify", False),
        ("wordpiece",),
        ("words", "classify", True, True),
        ("spaces", "classify", False, True),
        ("words", "language"),
        ("spaces", "language"),
    ],
)
@given(
    texts=st.lists(
        st.text(EDGE_CHARACTERS) | st.text() | st.sampled_from([*CORPUS, "<UNK> ÄPFEL", DECOMPOSED]),
        min_size=1,
        max_size=4,
    )
)
def test_text_ids_match_tensorflow(options, texts):
    tokenizer, tf_tokenizer = get_tokenizers(*options)
    actual = tf_tokenizer.encode_texts(tf.constant(texts), may_be_empty=False).numpy()
    assert [row[row > 0].tolist() for row in actual] == [
        ids or tokenizer.empty_text_ids for ids in encode_all(tokenizer, texts)
    ]


@given(
    st.lists(
        st.text(EDGE_CHARACTERS, max_size=8) | st.sampled_from([*DECOMPOSED.split(), "Singing", "RETRY", "re-12"]),
        min_size=1,
        max_size=9,
    )
)
def test_tagger_ids_match_tensorflow(tokens):
    tokenizer, tf_tokenizer = get_tokenizers("words", "tag")
    assert tf_tokenizer.encode_tokens(tf.constant([tokens])).numpy()[0].tolist() == [
        *map(tokenizer.get_token_id, tokens)
    ]


@pytest.mark.parametrize(
    "options", [("words",), ("chars",), ("wordpiece",), ("words", "tag"), ("spaces", "classify", False)]
)
def test_decomposed_accents_yield_the_same_tokens(options):
    tokenizer = get_tokenizers(*options)[0]
    decomposed, composed = encode_all(tokenizer, [DECOMPOSED, unicodedata.normalize("NFC", DECOMPOSED)])
    assert decomposed == composed


@pytest.mark.parametrize("options", [("words",), ("chars",), ("spaces", "classify", False, True), ("words", "tag")])
@given(st.lists(st.tuples(st.integers(0, 40), st.sampled_from(INVISIBLE)), min_size=1))
def test_invisible_characters_change_no_token(options, insertions):
    tokenizer = get_tokenizers(*options)[0]
    clean = text = "Good film! A\u0308pfel well-known 3.5 好看 re-do"
    for index, character in insertions:
        text = text[:index] + character + text[index:]
    assert tokenizer.encode(text) == tokenizer.encode(clean)


def test_unknown_words_keep_their_spelling():
    get_id = get_tokenizers("words", "tag")[0].get_token_id
    assert (
        get_id("singing") == get_id("zooming")
        and len({*map(get_id, ["singing", "Singing", "SINGING", "sings", "resing"])}) == 5
    )


def test_word_pieces_encode_unseen_words():
    tokenizer = get_tokenizers("wordpiece")[0]
    pieces = [tokenizer.vocabulary[piece] for piece in encode_all(tokenizer, ["filming"])[0]]
    assert (
        len(pieces) > 1
        and "".join(format_next_token("x" * n, piece, "wordpiece") for n, piece in enumerate(pieces)) == "filming"
    )


def test_generated_tokens_are_detokenized():
    text = ""
    for token in ["yes", ",", "it", "'", "s", "\n", "好", "看", "。"]:
        text += format_next_token(text, token, "words")
    assert text == "yes, it's\n好看。"


def test_tagger_tokenizes_raw_text_like_its_corpus():
    assert get_tokenizers("words", "tag")[0].split_for_tagging("Film! don't 3.5, well-known.") == [
        *("Film!", "don't", "3.5", ",", "well-known", ".")
    ]


@pytest.mark.parametrize("tokens", ["words", "spaces", "chars"])
@given(
    st.lists(st.lists(st.sampled_from([*"aA .,\n\t好İς<k\u00a0😀é\u0301e", "<unk>", "<UNK>"])).map("".join), min_size=1)
)
def test_batch_encoding_matches_single_texts(tokens, texts):
    data = {"train": "none", "tokens": tokens, "lowercase": True, "vocabulary": 20, "min_count": 1, "spelling": True}
    tokenizer = learn_tokenizer(texts[::2], Spec(data=data))
    expected = [
        [*map(tokenizer.get_token_id, re.findall(tokenizer.pattern, tokenizer.fold_case(tokenizer.normalize(text))))]
        for text in texts
    ]
    assert [ids.tolist() for ids in encode_batch(tokenizer, texts * 100)] == expected * 100


def test_unknown_stored_key_is_rejected():
    adapter = TypeAdapter(Tokenizer)
    stored = adapter.dump_python(get_tokenizers("words")[0], mode="json")
    assert adapter.validate_python(stored) == get_tokenizers("words")[0]
    with pytest.raises(ValidationError, match="renamed_field"):
        adapter.validate_python(stored | {"renamed_field": 1})
