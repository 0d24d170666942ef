"""Memory and time of whole training steps: python -m benchmarks.memory [section ...]

Every step recomputes its layers in the backward pass, optax's too. Bytes are arguments
plus temporaries in `memory_analysis()`, per parameter. `finetuning` downloads
HuggingFaceTB/SmolLM2-135M-Instruct from huggingface.co.
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_sign
from benchmarks import llama, report, text, timing
from benchmarks.transformer import Transformer

REPOSITORY, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 12
DECODER = Transformer(8192, 128, 1024, 16, 24)


class Setup(NamedTuple):
    """Optax has float32 weights. We have "8bit" state."""

    how: str  # "optax", "plain" or "layer-wise".
    dtype: str = "bfloat16"
    guards: bool = False  # Clips, and skips bad steps.
    groups: bool = False  # The embedding has a lower rate.
    parts: int = 1  # Micro-batches.

    def optimizer(self, rate: Any = 1e-4) -> optax.GradientTransformation:
        rate = rate if callable(rate) else optax.constant_schedule(rate)
        lean = functools.partial(optax_sign.adamaxw, nesterov=True, state_format="8bit")
        make = optax.adamw if self.how == "optax" else lean
        make = functools.partial(make, b2=0.95, mask=_matrices)
        tx = make(rate)
        if self.groups:
            parts = {True: make(lambda t: rate(t) / 4), False: tx}
            tx = optax.partition(parts, lambda p: {k: k == "embed" for k in p})
        if self.guards and self.how == "optax":
            tx = optax.apply_if_finite(
                optax.chain(optax.clip_by_global_norm(1.0), tx), 10
            )
        elif self.guards:
            tx = optax_sign.guarded(tx, max_norm=1.0)
        if self.parts == 1 or self.how == "layer-wise":
            return tx
        wrap = optax.MultiSteps if self.how == "optax" else optax_sign.accumulated
        return wrap(tx, self.parts)

    def compile(self, tx: Any, loss: Any, params: Any, batch: np.ndarray) -> Any:
        def plain(params: Any, state: Any, batch: Any) -> Any:
            value, grads = jax.value_and_grad(loss)(params, batch)
            return *timing.stepper(tx)((params, state), grads), value

        step = plain
        if self.how == "layer-wise":
            step = optax_sign.layerwise_step(tx, loss, micro_batches=self.parts)
        args = params, jax.eval_shape(tx.init, params), self.calls(batch)[0]
        return jax.jit(step, donate_argnums=(0, 1)).lower(*args).compile()

    def calls(self, batch: np.ndarray) -> list[np.ndarray]:
        return np.split(batch, 1 if self.how == "layer-wise" else self.parts)

    def run(self, step: Any, batch: np.ndarray, carry: Any) -> Any:
        for part in self.calls(batch):
            carry = step(*carry, part)[:2]
        return carry


def _matrices(params: Any) -> Any:
    """By name, since a stack of norms has two axes too."""
    return jax.tree.map_with_path(
        lambda path, _: path[-1].key == "kernel" or ".c_" in path[-1].key, params
    )


def bytes_per_parameter(compiled: Any, params: Any) -> str:
    memory, size = compiled.memory_analysis(), optax.tree.size(params)
    return f"{(memory.argument_size_in_bytes + memory.temp_size_in_bytes) / size:.1f}"


def windows_of(count: int, length: int) -> np.ndarray:
    return text.characters()[: count * (length + 1)].reshape(count, -1)


def decoder_loss(params: Any, windows: Any) -> jax.Array:
    def scan(block: Callable[..., Any], x: Any, layers: Any) -> Any:
        if not isinstance(layers, list):
            return jax.lax.scan(jax.checkpoint(block), x, layers)
        for layer in layers:
            x, _ = jax.checkpoint(block)(x, layer)
        return x, None

    return DECODER.loss(params, windows, scan)


STEPS_OF = {
    "`optax.adamw`, float32": Setup("optax", "float32"),
    "plain, float32": Setup("plain", "float32"),
    "plain, bfloat16": Setup("plain"),
    "layer-wise, float32": Setup("layer-wise", "float32"),
    "layer-wise, bfloat16": Setup("layer-wise"),
}
RECIPE = dict(guards=True, groups=True, parts=4)


def decoder() -> None:
    """A step of four micro-batches takes four times the tokens."""

    def cell(setup: Setup, as_list: bool = False) -> str:
        params = jax.eval_shape(lambda: DECODER.init(jax.random.key(0), setup.dtype))
        if as_list:
            layer = jax.tree.map(lambda p: p.update(shape=p.shape[1:]), params["h"])
            params["h"] = [layer] * DECODER.layers
        batch = windows_of(setup.parts, 128)
        step = setup.compile(setup.optimizer(), decoder_loss, params, batch)
        return bytes_per_parameter(step, params)

    recipes = [{}, {"guards": True}, {"guards": True, "parts": 4}]
    rows = [[k, *(cell(s._replace(**r)) for r in recipes)] for k, s in STEPS_OF.items()]
    listed = (cell(Setup("plain", **recipe), as_list=True) for recipe in recipes)
    report.table(
        "311M parameters in 24 layers, on 128 tokens at a time: bytes",
        ["step, weights", "bare", "clips and skips", "and 4 micro-batches"],
        [*rows, ["plain, bfloat16, a list of layers", *listed]],
    )


def seconds() -> None:
    runners, batch = {}, windows_of(1, 128)
    names = [name for name in STEPS_OF if "optax" in name or "bfloat16" in name]
    for name in names:
        for guards in False, True:
            setup = STEPS_OF[name]._replace(guards=guards)
            init = functools.partial(DECODER.init, dtype=setup.dtype)
            tx, params = setup.optimizer(), jax.jit(init)(jax.random.key(0))
            step = setup.compile(tx, decoder_loss, params, batch)
            run = functools.partial(setup.run, step, batch)
            runners[name, guards] = timing.looping(run, (params, tx.init(params)))
    times = timing.medians(runners, rounds=3)
    report.table(
        "311M parameters, on 128 tokens: seconds",
        ["step, weights", "bare", "clips and skips"],
        ([name, *(f"{times[name, g]:.2f}" for g in (False, True))] for name in names),
    )


def billion() -> None:
    model, batch = llama.sized(32_000, 2048, 20), windows_of(4, 1024)

    def row(name: str) -> list[str]:
        setup = STEPS_OF[name]._replace(**RECIPE)
        params = model.shapes(setup.dtype)
        step = setup.compile(setup.optimizer(), model.loss, params, batch)
        return [name, bytes_per_parameter(step, params)]

    size = optax.tree.size(model.shapes("float32"))
    title = f"A Flax model of {size:,} on 4 x 1,024 tokens, with the whole recipe"
    report.table(title, ["step, weights", "bytes"], map(row, STEPS_OF))


def finetune(setup: Setup, peak: float) -> list[str]:
    training, validation, test = text.split(text.tokens(REPOSITORY))
    model, params = llama.pretrained(REPOSITORY, setup.dtype)
    tx = setup.optimizer(optax.warmup_cosine_decay_schedule(0, peak, 2, STEPS))
    batches = training[: 4 * STEPS].reshape(STEPS, 4, -1)
    step = setup.compile(tx, model.loss, params, batches[0])
    carry, times = (params, tx.init(params)), []
    for batch in batches:
        start = time.perf_counter()
        carry = jax.block_until_ready(setup.run(step, batch, carry))
        times.append(time.perf_counter() - start)
    used, loss = timing.peak_bytes(), jax.jit(model.loss)
    scores = (
        jnp.stack([loss(carry[0], x) for x in np.split(part[:32], 8)]).mean()
        for part in (validation, test)
    )
    return [
        *(f"{score:.3f}" for score in scores),
        bytes_per_parameter(step, params),
        f"{used / 1e9:.2f}",
        f"{statistics.median(times):.2f}",
    ]


def finetuning() -> None:
    def row(name: str, peak: float) -> list[str]:
        setup = STEPS_OF[name]._replace(**RECIPE)
        return [name, f"{peak:.2g}", *timing.in_own_process(finetune, setup, peak)]

    header = "validation loss", "test loss", "bytes", "peak, GB", "seconds per step"
    report.table(
        f"SmolLM2, {STEPS} steps of 4 x 64 tokens, with the whole recipe",
        ["step, weights", "rate", *header],
        (row(name, peak) for name, peaks in RATES.items() for peak in peaks),
    )


RATES = {
    "`optax.adamw`, float32": [0, 2**-13, 2**-12, 2**-11],
    "layer-wise, bfloat16": [2**-12, 2**-11, 2**-10],
}

if __name__ == "__main__":
    report.main(__doc__, decoder, seconds, billion, finetuning)
