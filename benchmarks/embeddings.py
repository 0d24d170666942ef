"""Steps by rows beside dense ones: python -m benchmarks.embeddings [section ...]"""

import functools
import itertools
import re
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_sign
from benchmarks import report, study, timing

WIDTH, BATCH, NEGATIVES, STEPS = 64, 1024, 4, 1500


def stepper(tx: optax.GradientTransformation, by_rows: bool) -> Any:
    def step(carry: Any, ids: jax.Array, g: jax.Array) -> Any:
        table, state = carry
        if not by_rows:
            return timing.stepper(tx)(carry, jnp.zeros_like(table).at[ids].add(g))
        updates, state = tx.update(g, state, table, rows=ids)
        return optax.apply_updates(table, updates), state

    return step


def sizes() -> None:
    def seconds(
        size: int, fmt: str | None, dtype: str = "float32", jit: bool = True
    ) -> str:
        """One at a time, as ten million rows leave no room for a second."""
        tx = optax_sign.adamax(1e-3, state_format=fmt) if fmt else optax.adamax(1e-3)
        step, table = stepper(tx, bool(fmt)), jnp.ones((size, WIDTH), dtype)
        step = jax.jit(step, donate_argnums=0) if jit else step
        ids = np.random.default_rng(0).integers(size, size=(64, BATCH), dtype=np.int32)
        batches, g = itertools.cycle(list(jnp.asarray(ids))), table[:BATCH]
        run = timing.looping(
            lambda c: step(c, next(batches), g), (table, tx.init(table))
        )
        del table
        return f"{timing.medians({0: run}, rounds=7)[0] * 1e3:.3g}"

    def rows() -> Iterator[list[Any]]:
        for size in (10**5, 10**6, 10**7):
            ours = [seconds(size, fmt) for fmt in ("full", "16bit", "8bit")]
            if size > 10**6:
                yield [f"{size:,}", "", *ours, "", ""]
                continue
            slow = seconds(size, "8bit", "bfloat16"), seconds(size, "8bit", jit=False)
            yield [f"{size:,}", seconds(size, None), *ours, *slow]

    header = (
        "rows",
        "optax, dense",
        "full",
        "16bit",
        "8bit",
        "8bit, bfloat16",
        "8bit, eager",
    )
    report.table(f"AdaMax on {BATCH} ids of a table {WIDTH} wide: ms", header, rows())


def words() -> np.ndarray:
    """The source of Python's standard library, as word ids."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = (
        p
        for p in sorted(root.rglob("*.py"))
        if not {"site-packages", "test"} & set(p.relative_to(root).parts)
    )
    found = (re.findall(r"[A-Za-z_]\w*", p.read_text(errors="ignore")) for p in paths)
    ids: dict[str, int] = {}
    return np.int32([ids.setdefault(w, len(ids)) for w in itertools.chain(*found)])


def vectors() -> None:
    """Skip-gram with negative sampling. One table holds each word's two vectors."""
    corpus, rng = words(), np.random.default_rng(0)
    vocabulary = int(corpus.max()) + 1
    held_out, rest = np.split(rng.permutation(len(corpus) - 3), [40 * BATCH])
    places = np.concatenate([np.resize(rest, STEPS * BATCH), held_out])
    near = corpus[places + rng.integers(1, 4, len(places))]
    contexts = np.column_stack([near, rng.choice(corpus, (len(places), NEGATIVES))])
    ids = np.column_stack([corpus[places], vocabulary + contexts]).reshape(
        -1, BATCH, NEGATIVES + 2
    )
    training, validation, test = np.split(ids, [STEPS, STEPS + 20])

    def loss(looked_up: jax.Array) -> jax.Array:
        scores = jnp.sum(looked_up[..., :1, :] * looked_up[..., 1:, :], -1)
        return optax.softmax_cross_entropy(scores, jnp.eye(NEGATIVES + 1)[0]).mean()

    def run(fmt: str | None, rate: float) -> tuple[float, float, float]:
        schedule = optax.cosine_decay_schedule(rate, STEPS)
        tx = (
            optax_sign.adamax(schedule, state_format=fmt)
            if fmt
            else optax.adamax(schedule)
        )

        @functools.partial(jax.jit, donate_argnums=0)
        def step(carry: Any, ids: jax.Array) -> Any:
            return stepper(tx, bool(fmt))(carry, ids, jax.grad(loss)(carry[0][ids]))

        table = jax.random.normal(jax.random.key(0), (2 * vocabulary, WIDTH)) / WIDTH
        carry = jax.block_until_ready(step((table, tx.init(table)), training[0]))
        start = time.perf_counter()
        for ids in training[1:]:
            carry = step(carry, ids)
        table = jax.block_until_ready(carry[0])
        seconds = time.perf_counter() - start
        return float(loss(table[validation])), float(loss(table[test])), seconds

    def rows() -> Iterator[list[str]]:
        for fmt, start in (None, 2**-5), ("full", 2**-3), ("8bit", 2**-3):
            runs = functools.cache(functools.partial(run, fmt))
            rate = study.tune(lambda _, rate, runs=runs: runs(rate), start, {})["rate"]
            _, test_loss, seconds = runs(rate)
            name = f'rows, `"{fmt}"`' if fmt else "dense `optax.adamax`"
            yield [name, f"{rate:.2g}", f"{test_loss:.3f}", f"{seconds:.1f}"]

    title = f"Word vectors for {vocabulary:,} words, {STEPS} steps"
    report.table(title, ["step", "best rate", "test loss", "seconds"], rows())


if __name__ == "__main__":
    report.main(__doc__, sizes, vectors)
