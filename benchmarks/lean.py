"""What half-precision weights and compact state cost: python -m benchmarks.lean"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import optax

import optax_sign
from benchmarks import report, study, tasks

SEEDS, RATE = 2, 2**-6  # The study's best rate for AdaMax.
# Whose it is, the rule, the weights' dtype and our options.
RUNS: list[tuple[Any, str, str, dict[str, str]]] = [
    (optax, "adamaxw", "float32", {}),
    (optax, "adamaxw", "bfloat16", {}),
    (optax_sign, "adamaxw", "bfloat16", {"rounding": "nearest"}),
    (optax_sign, "adamaxw", "bfloat16", {"state_format": "8bit"}),
]


def rows() -> Iterator[list[str]]:
    task = tasks.characters()
    for library, rule, dtype, options in RUNS:
        make = functools.partial(getattr(library, rule), **options)
        entry = study.Entry(make, RATE, {}, dtype)
        run = tasks.runner(
            task, functools.partial(study.optimizer, entry, task.steps), dtype
        )
        losses = np.array(
            [run(seed, rate=entry.rate, shrink=0)[1] for seed in range(SEEDS)]
        )
        yield [
            f"`{library.__name__}.{rule.removesuffix('w')}`",
            ", ".join([dtype, *(f'`"{x}"`' for x in options.values())]),
            f"{losses.mean():.3f} ± {losses.std(ddof=1):.3f}",
        ]


if __name__ == "__main__":
    report.environment()
    header = "optimizer", "weights, option", "test loss"
    report.table(f"Mean and standard deviation of {SEEDS} seeds", header, rows())
