"""Trains a small Flax classifier on scikit-learn's digits with each optimizer.

The 1,797 images are E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten
Digits", from the UCI Machine Learning Repository.
"""

import functools
import time

import jax
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import optax_sign

STEPS, BATCH = 2000, 64


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in (256, 128):
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(10)(x)


@functools.partial(jax.jit, donate_argnums=0)
def train_step(
    state: TrainState, x: jax.Array, y: jax.Array
) -> tuple[TrainState, jax.Array]:
    def loss_of(params: optax.Params) -> jax.Array:
        logits = state.apply_fn(params, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


def train(
    name: str, tx: optax.GradientTransformation, x: np.ndarray, y: np.ndarray
) -> TrainState:
    model, rng = Classifier(), np.random.default_rng(0)
    params = model.init(jax.random.key(0), x[:1])
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    for step in (progress := trange(STEPS, desc=name, disable=None)):
        batch = rng.integers(len(x), size=BATCH)
        state, loss = train_step(state, x[batch], y[batch])
        if step % 100 == 0:
            progress.set_postfix(loss=float(loss))
    return state


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(
        images.astype(np.float32) / 16, labels, random_state=0, stratify=labels
    )
    rate = functools.partial(optax_sign.linear_cosine_decay_schedule, decay_steps=STEPS)
    optimizers = {
        "AdaMax": optax_sign.adamaxw(rate(0.016), b2=0.99, nesterov=True),
        "AddSign": optax_sign.addsign(rate(0.1)),
        "PowerSign": optax_sign.powersign(rate(0.1)),
    }
    rows = [f"\n{'optimizer':<10} {'held-out accuracy':>18} {'seconds':>8}"]
    for name, tx in optimizers.items():
        start = time.perf_counter()
        state = train(name, optax_sign.guarded(tx, max_norm=1.0), x, y)
        accuracy = (state.apply_fn(state.params, x_test).argmax(-1) == y_test).mean()
        rows.append(f"{name:<10} {accuracy:>18.1%} {time.perf_counter() - start:>8.1f}")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
