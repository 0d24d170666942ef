"""Saves one tiny state per optimizer and wrapper: python -m tests.record_states

Each file pins a released format, with the update that must follow it. Files that
exist are never rewritten: a later release must open them as they are.
"""

import itertools

import numpy as np
import optax
from flax import serialization

import optax_sign
from tests.helpers import DATA, FORMATS, PAPERS, make, normal, train

STATES = DATA / "states"


def tree(*leading, seed):
    scale = np.logspace(-8, 4, 16, dtype=np.float32)
    return {
        "w": normal(*leading, 2, 16, seed=seed) * scale,
        "b": normal(*leading, 8, dtype="bfloat16", seed=seed),
    }


OPTIMIZERS = {f"{r}_{f}": make(r, f) for r, f in itertools.product(PAPERS, FORMATS)}
WRAPPERS = {
    "in_float32": optax_sign.in_float32(
        optax.chain(optax.clip_by_global_norm(1.0), make("adamax", "16bit"))
    ),
    "guarded": optax_sign.guarded(make("adamax", "8bit"), 1.0),
    "accumulated": optax_sign.accumulated(make("addsign"), 3),
}

if __name__ == "__main__":
    STATES.mkdir(exist_ok=True)
    for name, tx in (OPTIMIZERS | WRAPPERS).items():
        path = STATES / f"{name}.msgpack"
        if not path.exists():
            params, state = train(tx, tree(seed=0), tree(20, seed=1))
            grads = tree(seed=2)
            saved = dict(params=params, state=state, grads=grads)
            saved["moments"] = optax_sign.get_moments(state)
            saved["updates"] = tx.update(grads, state, params)[0]
            path.write_bytes(serialization.to_bytes(saved))
