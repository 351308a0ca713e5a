"""Untrained models of every kind, drawn at random."""

from pathlib import Path

from rnnbuild.data.encoding import Column, Encoding
from rnnbuild.data.text.vocabulary import learn_tokenizer
from rnnbuild.model.config import ModelConfig
from rnnbuild.spec import Spec

CUSTOM_CELLS = Path(__file__).with_name("custom_cells.py")
CELLS = [
    *(("rnn", {"activation": name}) for name in ("tanh", "relu")),
    *(("gru", {"reset": name}) for name in ("after", "after", "before", "none")),
    *(("lstm", gates) for gates in ({}, {}, {"peephole": True}, {"coupled": True}, {"projection": 6})),
    ("fastgrnn", {}),
    (f"{CUSTOM_CELLS}:every_operation", {}),
    (f"{CUSTOM_CELLS}:delay_line", {}),
]
WORDS = "The quick brown Fox jumps over the lazy dog and then the Dog jumped over 2 foxes".split()  # noqa: SIM905


def generate_model_config(rng):
    def choose(*choices):
        return choices[rng.integers(len(choices))]

    head_type, (cell, gates) = choose("classify", "classify", "regress", "tag", "language", "forecast"), choose(*CELLS)
    reads_text = head_type == "language" or (head_type != "forecast" and choose(True, False, False))
    head = {"type": head_type, "dense": choose([], [], [9])} | {
        "tag": {"crf": choose(True, False)},
        "language": {"tied": choose(True, False)},
        "forecast": {
            "horizon": choose(1, 5),
            "joint": choose(True, False),
            "relative": choose(True, False),
            "scaling": choose("global", "window"),
        },
    }.get(head_type, {"pool": choose("last", "mean", "max", "attention")})
    gates = gates | choose({}, {}, {}, {"layer_norm": True}, {"rank": 3}, {"bias": False})
    model = {
        "cell": cell,
        "gates": gates,
        "head": head,
        "units": int(rng.integers(4, 56)),
        "depth": choose(1, 1, 2, 3),
    }
    model |= {"bidirectional": head_type != "language" and choose(True, False, False), "residual": choose(True, False)}
    encoding = Encoding(labels=["a", "b", "c"] if head_type in ("classify", "tag") else [])
    encoding.yes_or_no = head_type == "classify" and choose(True, False, False)
    if reads_text:
        tokens = "words" if head_type == "tag" else choose("words", "words", "chars", "spaces")
        data = {"tokens": tokens, "lowercase": choose(True, False), "vocabulary": 100, "min_count": 1}
        data["spelling"] = head_type != "language" and tokens != "chars" and choose(True, False)
        model["embedding"] = choose(5, 16)
    else:
        data, model["patch"] = {"window": 32, "stride": 8}, 1 if head_type == "tag" else choose(1, 1, 3, 4)
        encoding.features = [
            Column(str(n), 1.0, 2.0, non_negative=choose(True, False, False)) for n in range(choose(1, 3, 6))
        ]
    spec = Spec(data={"train": "none", **data}, model=model)
    encoding.tokenizer = learn_tokenizer([*WORDS, rng.choice(["cafe", "café"])], spec) if reads_text else None
    encoding.targets = {"regress": [Column("y")], "forecast": encoding.features[:2]}.get(head_type, [])
    return ModelConfig.from_spec(spec, encoding)
