"""How far the compact formats stray from float64: python -m benchmarks.accuracy"""

from unittest import mock

import jax
import numpy as np
import optax

import optax_sign
from optax_sign._arrays import formats
from tests import oracle

KINDS = ("dense", "sparse", "drifting", "steady")


def gradients(kind: str, steps: int = 3000, size: int = 512) -> np.ndarray:
    """Heavy tails, magnitudes from 1e-9 to 1e5, and a scale that falls 100-fold."""
    rng = np.random.default_rng(0)
    g = rng.standard_t(3, (steps, size))
    if kind == "sparse":
        g *= rng.random(g.shape) < 0.03
    if kind == "drifting":  # A mean, as large as the noise, that changes slowly.
        g += np.sin(np.arange(steps)[:, None] / 200 + rng.uniform(0, 7, size))
    if kind == "steady":  # So little noise that rounding to nearest can stall.
        g = 1 + g / 1000
    g *= np.logspace(-9, 5, size) * np.logspace(0, -2, steps)[:, None]
    return g.astype(np.float32)


def _updates(tx: optax.GradientTransformation, grads: np.ndarray) -> np.ndarray:
    run = jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(grads[0]), grads)
    return np.asarray(run[1], np.float64)


def adamax_error(grads: np.ndarray, fmt: str, b1: float) -> tuple[float, float]:
    """The relative L2 error of the updates, and that of their mean size."""
    got = _updates(optax_sign.adamax(1.0, b1, state_format=fmt), grads)
    want = oracle.adamax(grads, 1.0, b1)
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    return error, abs(got).mean() / abs(want).mean() - 1


def sign_error(grads: np.ndarray, fmt: str, b1: float) -> float:
    """The share of non-zero gradients for which the sign of m is not float64's."""
    got = _updates(optax_sign.addsign(1.0, b1, alpha=0.0, state_format=fmt), grads)
    want = oracle.addsign(grads, 1.0, b1, alpha=0.0)
    return (np.sign(got) != np.sign(want))[grads != 0].mean()


def main() -> None:
    data = [gradients(kind) for kind in KINDS]
    print("The worst of", ", ".join(KINDS), "gradients\n")
    print("| format | `b1` | AdaMax: L2 error | mean step size | signs that differ |")
    print("|---|---|---|---|---|")
    for fmt in ("16bit", "8bit"):
        for b1 in (0.9, 0.95, 0.98, 0.99, 0.995, 0.999):
            errors = np.array(
                [[*adamax_error(g, fmt, b1), sign_error(g, fmt, b1)] for g in data]
            )
            worst = [f"{max(column, key=abs):.2%}" for column in errors.T]
            print(f'| `"{fmt}"` | {b1} |', " | ".join(worst), "|")


if __name__ == "__main__":
    # The limits on b1 come from this table, so it must look beyond them.
    with mock.patch.object(formats.Packed, "tracks", return_value=True):
        main()
