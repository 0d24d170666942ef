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
    only: str = ""  # What an optimizer's name must start with.


def sgd(rate: Any, b1: Any, weight_decay: Any) -> optax.GradientTransformation:
    decay = optax.add_decayed_weights(weight_decay)
    return optax.chain(optax.trace(b1), decay, optax.scale_by_learning_rate(rate))


def adamax(rate: float, **options: Any) -> Entry:
    dtype = "bfloat16" if "state_format" in options else "float32"
    return Entry(functools.partial(optax_sign.adamaxw, **options), rate, B2, dtype)


B2: dict[str, tuple[float, ...]] = {"b2": (0.99, 0.999, 0.95)}
SIGN_DECAYS, RATE_DECAYS = (
    ("none", "linear", "cosine", "restart"),
    ("cosine", "linear cosine"),
)
SIGN: dict[str, tuple[float, ...]] = {"sign_decay": (0, 1, 2, 3), "rate_decay": (0, 1)}
ENTRIES = {
    "SGD with momentum": Entry(sgd, 2**-2, {}),
    "AdamW": Entry(optax.adamw, 2**-7, B2),
    "NAdamW": Entry(optax.nadamw, 2**-7, B2),
    "Lion": Entry(optax.lion, 2**-10, B2),
    "AdaMax": adamax(2**-6),
    "AdaMax, 4 bytes": adamax(2**-6, state_format="8bit"),
    "AdaMax, cautious": adamax(2**-6, caution=True),
    "AdaMax, cautious, 4 bytes": adamax(2**-6, caution=True, state_format="8bit"),
    "AddSign": Entry(optax_sign.addsign, 2**-2, SIGN),
    "PowerSign": Entry(optax_sign.powersign, 2**-2, SIGN),
}
SHARED: dict[str, tuple[float, ...]] = {"shrink": (0, 1, 4), "b1": (0.9, 0.8, 0.95)}
PROTOCOLS = {
    "characters": Protocol(tasks.characters, "loss", SHARED),
    "images": Protocol(tasks.images, "errors, %", SHARED),
    "finetuning": Protocol(tasks.finetuning, "loss", {"shrink": (0,)}, 3, 32, "Ada"),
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


def compare(name: str, labels: list[str], length: float) -> dict[str, np.ndarray]:
    """Prints a task's table, and returns the test score of each seed."""
    protocol, results, rows = PROTOCOLS[name], {}, []
    task = protocol.task()
    task = task._replace(steps=round(task.steps * length))
    for label in (label for label in labels if label.startswith(protocol.only)):
        entry = ENTRIES[label]
        run = tasks.runner(
            task, functools.partial(optimizer, entry, task.steps), entry.dtype
        )
        run = remembered(RUNS / f"{name}, {task.steps} steps" / label, run)
        choices = entry.choices | protocol.choices
        setting = tune(run, entry.rate / protocol.lower_rates, choices)
        scores = np.array([run(seed, **setting)[1] for seed in range(protocol.seeds)])
        summary = f"{scores.mean():.3f} ± {scores.std(ddof=1):.3f}"
        rows.append(
            [label, summary, f"{setting['rate']:.2g}", describe(setting, task.steps)]
        )
        results[label] = scores
    header = "optimizer", f"test {protocol.unit}", "rate", "other choices"
    report.table(f"{name}: mean and deviation of {protocol.seeds} seeds", header, rows)
    return results


def plot(results: dict[str, dict[str, np.ndarray]]) -> None:
    fig, panels = report.figure(1, len(results), sharey=True)
    for panel, (name, by_label) in zip(panels, results.items(), strict=True):
        for label, scores in by_label.items():
            color = (
                "C0" if label.startswith(("AdaMax", "AddSign", "PowerSign")) else "gray"
            )
            panel.plot(scores, [label] * len(scores), "o", color=color, alpha=0.5)
        panel.axvline(by_label["AdamW"].mean(), color="gray", linewidth=1)
        panel.set(title=name, xlabel=f"test {PROTOCOLS[name].unit}")
    panels[0].invert_yaxis()
    report.save(fig, "study")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=", ".join(PROTOCOLS))
    parser.add_argument("--only", nargs="+", choices=ENTRIES, default=list(ENTRIES))
    parser.add_argument("--length", type=float, default=1, help="multiplies the steps")
    args = parser.parse_args()
    report.environment()
    results = {
        name: compare(name, args.only, args.length) for name in args.tasks or PROTOCOLS
    }
    if not args.tasks and args.only == list(ENTRIES) and args.length == 1:
        plot(results)
