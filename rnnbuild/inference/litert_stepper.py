"""Advances a language model by one token on LiteRT."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from rnnbuild.compiler.backends.tflite.model import build_litert_model
from rnnbuild.compiler.lowering import lower_model
from rnnbuild.compiler.passes.fuse_gates import fuse_gates
from rnnbuild.inference.engine import TokenStepper
from rnnbuild.model.config import ModelConfig
from rnnbuild.utils.arrays import Array


def create_litert_stepper(config: ModelConfig, weights: Mapping[str, Array]) -> TokenStepper:
    """Return a stepper that runs the program's `step` signature, with one native call for each token."""
    content = build_litert_model(fuse_gates(lower_model(config, weights))).to_bytes()
    run_step = Interpreter(model_content=content, num_threads=1).get_signature_runner("step")
    initial_state = np.zeros(run_step.get_input_details()["state"]["shape"], np.float32)

    def step_token(token: int, state: Any) -> tuple[Array, Any]:
        outputs = run_step(ids=np.array([token], np.int32), state=initial_state if state is None else state)
        return outputs["probabilities"][0], outputs["state"]

    return step_token
