"""Tunes every optimizer alike and compares them: python -m benchmarks.study [task ...]

A setting is chosen on validation data with one seed, and then scored on test data with
several. Finished runs are kept in .study/, so a study can be stopped and continued;
delete that folder to start afresh.
"""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import optax_sign
from benchmarks import report, tasks

RUNS = Path(".study")
Setting = dict[str, float]
Run = Callable[..., list[float]]


class Entry(NamedTuple):
    """An optimizer, the rate that its search starts from, and its other choices."""

    make: Callable[..., optax.GradientTransformation]
    rate: float
    choices: dict[str, tuple[float, ...]]
    dtype: str = "float32"


class Protocol(NamedTuple):
    task: Callable[[], tasks.Task]
    unit: str
    # Every optimizer has these. `shrink` is `rate * weight_decay * steps`, which means
    # the same to all.
    choices: dict[str, tuple[float, ...]]
    seeds: int = 5
    lower_rates: int = 1
    only: tuple[str, ...] = ("",)  # What an optimizer's name must start with.


def adamax(rate: float, **options: Any) -> Entry:
    dtype = "bfloat16" if "state_format" in options else "float32"
    return Entry(functools.partial(optax_sign.adamaxw, **options), rate, B2, dtype)


def is_hidden(path: Any, p: Any) -> bool:
    """The transformer's stacked matrices, and the MLP's but for its last."""
    return p.ndim == 3 or ("kernel" in jax.tree_util.keystr(path) and p.shape[-1] != 10)


def muon(
    rate: Any, b1: Any, b2: Any, weight_decay: Any
) -> optax.GradientTransformation:
    """It leaves all but the hidden matrices to Adam. At this RMS they share a rate."""

    def axes(path: Any, p: Any) -> Any:
        matrix = optax.contrib.MuonDimensionNumbers(-2, -1)
        return matrix if is_hidden(path, p) else None

    return optax.contrib.muon(
        rate,
        beta=b1,
        adam_b1=b1,
        adam_b2=b2,
        weight_decay=weight_decay,
        adam_weight_decay=weight_decay,
        muon_weight_dimension_numbers=functools.partial(jax.tree.map_with_path, axes),
        consistent_rms=0.2,
    )


def muon_with_adamax(rate: Any, **options: Any) -> optax.GradientTransformation:
    rest = optax_sign.adamaxw(rate, nesterov=True, state_format="8bit", **options)
    labels = functools.partial(jax.tree.map_with_path, is_hidden)
    parts = {True: muon(rate, **options), False: rest}
    return optax_sign.guarded(optax.partition(parts, labels), max_norm=1.0)


B2: dict[str, tuple[float, ...]] = {"b2": (0.99, 0.999, 0.95)}
SIGN_DECAYS, RATE_DECAYS = (
    ("none", "linear", "cosine", "restart"),
    ("cosine", "linear cosine"),
)
SIGN: dict[str, tuple[float, ...]] = {"sign_decay": (0, 1, 2, 3), "rate_decay": (0, 1)}
ENTRIES = {
    "AdamW": Entry(optax.adamw, 2**-7, B2),
    "NAdamW": Entry(optax.nadamw, 2**-7, B2),
    "Nesterov AdaMax": adamax(2**-6, nesterov=True),
    "Nesterov AdaMax, 4 bytes": adamax(2**-6, nesterov=True, state_format="8bit"),
    "Muon": Entry(muon, 2**-7, B2),
    "Muon with AdaMax": Entry(muon_with_adamax, 2**-7, B2, "bfloat16"),
    "AddSign": Entry(optax_sign.addsign, 2**-2, SIGN),
    "PowerSign": Entry(optax_sign.powersign, 2**-2, SIGN),
}
SHARED: dict[str, tuple[float, ...]] = {"shrink": (0, 1, 4), "b1": (0.9, 0.8, 0.95)}
PROTOCOLS = {
    "characters": Protocol(tasks.characters, "loss", SHARED, 3),
    "images": Protocol(tasks.images, "errors, %", SHARED),
    "finetuning": Protocol(
        tasks.finetuning, "loss", {"shrink": (0,)}, 3, 32, ("NAdamW", "Nesterov")
    ),
}


def optimizer(
    entry: Entry,
    steps: int,
    rate: Any,
    shrink: Any,
    rate_decay: Any = 0,
    **options: Any,
) -> optax.GradientTransformation:
    """5% of the steps warm up, and the rest decay. Schedules are picked by number."""
    warm = steps // 20
    rate_decays = [
        optax.cosine_decay_schedule(1.0, steps - warm),
        optax_sign.linear_cosine_decay_schedule(1.0, steps - warm),
    ]
    sign_decays = [
        lambda t: 1.0,
        optax_sign.linear_sign_decay(steps),
        optax_sign.cosine_sign_decay(steps),
        optax_sign.restart_sign_decay(steps, 10),
    ]
    schedule = optax.join_schedules(
        [
            optax.linear_schedule(0.0, 1.0, warm),
            functools.partial(jax.lax.switch, rate_decay, rate_decays),
        ],
        [warm],
    )
    if "sign_decay" in options:
        picked = options["sign_decay"]
        options["sign_decay"] = functools.partial(jax.lax.switch, picked, sign_decays)
    decay = shrink / (rate * steps)
    return entry.make(lambda t: rate * schedule(t), weight_decay=decay, **options)


def remembered(folder: Path, run: Run) -> Run:
    def recall(seed: int, **setting: float) -> list[float]:
        path = folder / ",".join(
            f"{k}={x}" for k, x in {**setting, "seed": seed}.items()
        )
        if not path.exists():
            scores = run(seed, **setting)
            folder.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(scores))
        return np.nan_to_num(json.loads(path.read_text()), nan=np.inf).tolist()

    return recall


def tune(run: Run, rate: float, choices: dict[str, tuple[float, ...]]) -> Setting:
    """Finds a rate that beats its half and double, each choice, then the rate again."""

    def best(setting: Setting, name: str, values: Any) -> Setting:
        return min(({**setting, name: x} for x in values), key=lambda s: run(0, **s)[0])

    def climb(setting: Setting) -> Setting:
        better = best(setting, "rate", (setting["rate"] * x for x in (1, 0.5, 2)))
        return setting if better == setting else climb(better)

    setting = climb({"rate": rate} | {name: x[0] for name, x in choices.items()})
    for name, values in choices.items():
        setting = best(setting, name, values)
    return climb(setting)


def describe(setting: Setting, steps: int) -> str:
    words = [f"`{name}={setting[name]}`" for name in ("b1", "b2") if name in setting]
    if setting["shrink"]:
        words += [f"`weight_decay={setting['shrink'] / setting['rate'] / steps:.2g}`"]
    if setting.get("sign_decay"):
        words += [f"{SIGN_DECAYS[int(setting['sign_decay'])]} sign decay"]
    if setting.get("rate_decay"):
        words += [f"{RATE_DECAYS[int(setting['rate_decay'])]} decay"]
    return ", ".join(words)


def tuned(
    name: str, task: tasks.Task, label: str, length: float
) -> tuple[Run, Setting]:
    """At another length, only the rate and the weight decay are tuned afresh."""
    entry, protocol, steps = ENTRIES[label], PROTOCOLS[name], round(task.steps * length)
    make = functools.partial(optimizer, entry, steps)
    run = tasks.runner(task._replace(steps=steps), make, entry.dtype)
    run = remembered(RUNS / f"{name}, {steps} steps" / label, run)
    rate, choices = entry.rate / protocol.lower_rates, entry.choices | protocol.choices
    if length != 1:
        _, usual = tuned(name, task, label, 1)
        shrinks = tuple(dict.fromkeys([usual["shrink"], *choices["shrink"]]))
        rate, choices = usual["rate"], {k: (usual[k],) for k in choices}
        choices["shrink"] = shrinks
    return run, tune(run, rate, choices)


def compare(name: str, labels: list[str], length: float) -> None:
    protocol, rows = PROTOCOLS[name], []
    task, seeds = protocol.task(), protocol.seeds
    for label in (label for label in labels if label.startswith(protocol.only)):
        run, setting = tuned(name, task, label, length)
        scores = np.array([run(seed, **setting)[1] for seed in range(seeds)])
        summary = f"{scores.mean():.3f} ± {scores.std(ddof=1):.3f}"
        rows.append(
            [
                label,
                summary,
                f"{setting['rate']:.2g}",
                describe(setting, round(task.steps * length)),
            ]
        )
    header = "optimizer", f"test {protocol.unit}", "rate", "other choices"
    report.table(f"{name}: mean and deviation of {seeds} seeds", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=", ".join(PROTOCOLS))
    parser.add_argument("--only", nargs="+", choices=ENTRIES, default=list(ENTRIES))
    parser.add_argument("--length", type=float, default=1, help="multiplies the steps")
    args = parser.parse_args()
    report.environment()
    for name in args.tasks or PROTOCOLS:
        compare(name, args.only, args.length)
