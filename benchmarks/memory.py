"""Memory and time of whole training steps: python -m benchmarks.memory [section ...]

Every step recomputes its layers in the backward pass, optax's too. "Compiled" memory is
arguments plus temporaries in `memory_analysis()`. `finetuning` downloads
openai-community/gpt2 from huggingface.co, and `billions` needs about 16 GB.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import optax_sign
from benchmarks import report, text, timing, transformer
from benchmarks.transformer import Transformer

REPOSITORY, STEPS = "openai-community/gpt2", 30


class Setup(NamedTuple):
    dtype: str
    ours: bool = True
    layerwise: bool = False
    max_norm: float | None = None

    def optimizer(self, rate: Any = 1.0) -> optax.GradientTransformation:
        """At `rate` times the rate that the study found best for fine-tuning."""
        rate = rate if callable(rate) else optax.constant_schedule(rate)
        if not self.ours:
            return optax.adamw(lambda t: 2**-13 * rate(t), b2=0.95)
        return optax_sign.adamaxw(
            lambda t: 2**-12 * rate(t), b2=0.95, caution=True, state_format="8bit"
        )

    def compile(self, tx: Any, model: Transformer, params: Any, windows: Any) -> Any:
        def scan(f: Callable[..., Any], *args: Any) -> Any:
            return jax.lax.scan(jax.checkpoint(f), *args)

        def plain(params: Any, state: Any, windows: Any) -> Any:
            value, grads = jax.value_and_grad(model.loss)(params, windows, scan)
            return *timing.stepper(tx)((params, state), grads), value

        step = (
            optax_sign.layerwise_step(tx, model.loss, max_norm=self.max_norm)
            if self.layerwise
            else plain
        )
        args = params, jax.eval_shape(tx.init, params), windows
        return jax.jit(step, donate_argnums=(0, 1)).lower(*args).compile()


SETUPS = {
    "`optax.adamw`, float32": Setup("float32", ours=False),
    "plain, float32": Setup("float32"),
    "plain, bfloat16": Setup("bfloat16"),
    "layer-wise, float32": Setup("float32", layerwise=True),
    "layer-wise, bfloat16": Setup("bfloat16", layerwise=True),
    "layer-wise, bfloat16, `max_norm`": Setup("bfloat16", layerwise=True, max_norm=1.0),
}


def bytes_per_parameter(compiled: Any, params: Any) -> str:
    memory, size = (
        compiled.memory_analysis(),
        sum(p.size for p in jax.tree.leaves(params)),
    )
    return f"{(memory.argument_size_in_bytes + memory.temp_size_in_bytes) / size:.1f}"


def windows_of(steps: int) -> np.ndarray:
    return text.characters()[: steps * 129].reshape(steps, 1, 129)


def decoder() -> None:
    model, (windows,) = Transformer(8192, 128, 1024, 16, 24), windows_of(1)
    sizes, runners = {}, {}
    for name, setup in SETUPS.items():
        tx, params = (
            setup.optimizer(),
            jax.jit(model.init, static_argnums=1)(jax.random.key(0), setup.dtype),
        )
        step = setup.compile(tx, model, params, windows)
        sizes[name] = bytes_per_parameter(step, params)
        runners[name] = timing.looping(
            lambda c, step=step: step(*c, windows)[:2], (params, tx.init(params))
        )
    seconds = timing.medians(runners, rounds=3)
    rows = ([name, sizes[name], f"{seconds[name]:.2f}"] for name in SETUPS)
    header = "step, weights", "compiled, bytes per parameter", "seconds"
    report.table(
        "A decoder of 311M parameters and 24 layers, on 128 tokens", header, rows
    )


def train(setup: Setup, tx: Any, model: Transformer, params: Any, batches: Any) -> Any:
    """The last weights, each step's loss, and the cells that all tables share."""
    step, state = setup.compile(tx, model, params, batches[0]), tx.init(params)
    seconds, losses = [], []
    for windows in batches:
        start = time.perf_counter()
        params, state, loss = jax.block_until_ready(step(params, state, windows))
        seconds.append(time.perf_counter() - start)
        losses.append(float(loss))
    cells = (
        bytes_per_parameter(step, params),
        f"{timing.peak_bytes() / 1e9:.2f}",
        f"{statistics.median(seconds):.2f}",
    )
    return params, losses, cells


def finetune(setup: Setup) -> list[str]:
    training, _, test = text.split(text.tokens(REPOSITORY))
    model, params = transformer.pretrained(REPOSITORY, setup.dtype)
    tx = setup.optimizer(optax.warmup_cosine_decay_schedule(0, 1, 2, STEPS))
    batches = training[: 2 * STEPS].reshape(STEPS, 2, -1)
    params, _, cells = train(setup, tx, model, params, batches)
    return [f"{jax.jit(model.loss)(params, test[:32]):.3f}", *cells]


def finetuning() -> None:
    names = [
        name for name in SETUPS if "max_norm" not in name and name != "plain, float32"
    ]
    rows = ([name, *timing.in_own_process(finetune, SETUPS[name])] for name in names)
    report.table(
        f"GPT-2, {STEPS} steps of 128 tokens",
        ["step, weights", "test loss", *CELLS],
        rows,
    )


def billions() -> None:
    model, setup = Transformer(8192, 128, 2560, 20, 38), SETUPS["layer-wise, bfloat16"]
    params = model.init(jax.random.key(0), setup.dtype)
    size = sum(p.size for p in jax.tree.leaves(params))
    batches = np.repeat(windows_of(1), 3, axis=0)
    _, losses, cells = train(setup, setup.optimizer(0.01), model, params, batches)
    row = [f"{size:,}", ", ".join(f"{x:.2f}" for x in losses), *cells]
    report.table(
        "Three layer-wise steps on one batch", ["parameters", "losses", *CELLS], [row]
    )


CELLS = "compiled, bytes per parameter", "peak of the process, GB", "seconds per step"

if __name__ == "__main__":
    report.main(__doc__, decoder, finetuning, billions)
