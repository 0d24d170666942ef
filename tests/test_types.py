"""What a user's type checker makes of the library."""

import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT

PROGRAM = """
from typing import assert_type

import jax
import optax_sign

type Params = dict[str, jax.Array]


def loss(params: Params, x: jax.Array, *, scale: float = 1.0) -> jax.Array:
    return scale * params["w"] @ x


def train(params: Params, x: jax.Array, fmt: optax_sign.StateFormat) -> None:
    optax_sign.adamax(0.1, state_format="4bit")  # error
    optax_sign.addsign(0.1, rounding="up")  # error
    tx = optax_sign.guarded(optax_sign.adamaxw(0.1, state_format=fmt), 1.0)
    _, state = tx.update(params, tx.init(params), params)
    assert_type(state, optax_sign.GuardedState)
    assert_type(state.norm, jax.Array)
    state.skips  # error
    assert_type(optax_sign.accumulated(tx, 4).init(params).pending, jax.Array)

    step = optax_sign.layerwise_step(tx, loss)
    result = step(params, state, x, scale=2.0)
    assert_type(result, tuple[Params, optax_sign.GuardedState, jax.Array])
    step(params, state)  # error
    step(params, state, x, shift=2.0)  # error
"""


@pytest.mark.thorough
def test_mypy_finds_each_mistake_and_no_other(tmp_path):
    (path := tmp_path / "user.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", path]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    lines = enumerate(PROGRAM.splitlines(), 1)
    found = {int(n) for n in re.findall(r"user\.py:(\d+): error", report)}
    assert found == {n for n, line in lines if line.endswith("# error")}, report
