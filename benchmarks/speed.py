"""Times the optimizers beside their peers: python -m benchmarks.speed [section ...]

A speed-up is the peer's median time over ours, from one interleaved run. The peer
is `optax.adamax` or a plain jitted sign rule, with float32 weights. It runs twice,
and its speed-up over itself shows the noise. --rules narrows the rules, and --trees
the trees of `guarded`, `donated` and `extras`.
"""

import argparse
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

import optax_sign
from benchmarks import peers, report, study, text, timing, transformer, trees
from examples.train import Classifier

RULES = ("adamax", "addsign", "powersign")
FORMATS = ("full", "16bit", "8bit")
TREES = trees.LARGE | trees.SMALL
VARIANTS = list(itertools.product(("float32", "bfloat16"), FORMATS))
COLUMNS = [fmt if dtype == "float32" else f"bf16, {fmt}" for dtype, fmt in VARIANTS]
PEERS = ("peer", "peer again")
SPEEDUPS = ["peer, ms", PEERS[1], *COLUMNS]


def ours(rule: str, fmt: str, **options: Any) -> optax.GradientTransformation:
    return getattr(optax_sign, rule)(1e-3, state_format=fmt, **options)


def race(
    rule: str, tree: Any, runner: Any, **others: timing.Runner
) -> dict[Any, float]:
    """Times `runner(tx, tree)` for the peer and for each of our variants."""
    cast = {dtype: optax.tree.cast(tree, dtype) for dtype in ("float32", "bfloat16")}
    runners = {
        (dtype, fmt): runner(ours(rule, fmt), cast[dtype]) for dtype, fmt in VARIANTS
    }
    twins = {key: runner(peers.baseline(rule), tree) for key in PEERS}
    return timing.medians({**twins, **runners, **others})


def speedups(seconds: dict[Any, float]) -> list[str]:
    ratios = (f"{seconds['peer'] / seconds[key]:.2f}" for key in (PEERS[1], *VARIANTS))
    return [f"{seconds['peer'] * 1e3:.4g}", *ratios]


def compare(title: str, interface: str, shapes: dict[str, trees.Shapes]) -> list[Any]:
    runner, rows = functools.partial(timing.optimizing, interface=interface), []
    for name in shapes:
        tree = timing.random_tree(shapes[name])
        rows += [[rule, name, *speedups(race(rule, tree, runner))] for rule in RULES]
    rows.sort(key=lambda row: row[0])
    report.table(title, ["rule", "tree", *SPEEDUPS], rows)
    return rows


def donated() -> None:
    rows = compare("Donated jit step: speed-up", "donated", TREES)
    rows = [row for row in rows if row[0] == RULES[0]]
    fig, panel = report.figure(1, 1)
    places, colors = np.arange(len(rows)), ["C0", "C1", "C2"] * 2
    for i, (label, color) in enumerate(zip(COLUMNS, colors, strict=True)):
        heights = [float(row[i - len(COLUMNS)]) for row in rows]
        panel.bar(
            places + (i - 2.5) / 7,
            heights,
            1 / 7,
            label=label,
            color=color,
            alpha=1 - i // 3 / 2,
        )
    panel.axhline(1, color="black", linewidth=1)
    panel.set_xticks(places, [row[1].replace(", ", ",\n") for row in rows], fontsize=9)
    device = jax.devices()[0].device_kind
    panel.set(
        title=f"{RULES[0]}, donated step, {device}",
        ylabel="speed-up over the float32 peer",
    )
    fig.legend(loc="outside right", frameon=False)
    report.save(fig, f"speed_{jax.default_backend()}")


def undonated() -> None:
    shapes = {"ResNet-50": trees.resnet50(), "small MLP": trees.SMALL["small MLP"]}
    compare("jit step without donation: speed-up", "undonated", shapes)


def eager() -> None:
    shapes = {f"{n} leaves": trees.small_leaves(n) for n in (50, 500)}
    shapes |= {
        "decoder, 52 leaves": trees.gpt2(4, 64, 128),
        "ResNet-50": trees.resnet50(),
    }
    compare("Eager update: speed-up", "eager", shapes)


def limit() -> None:
    """One pass must read the gradient, and read and write the weight and the state."""
    size = 2**27
    tree, rows = timing.random_tree([(size // 8192, 8192)]), []
    for rule in RULES:
        copy, copied = timing.copying()
        seconds = race(rule, tree, timing.optimizing, copy=copy)
        bandwidth = copied / seconds["copy"]
        rows.append([rule, f"{bandwidth / 1e9:.0f}"])
        for dtype, fmt in VARIANTS:
            state = ours(rule, fmt).init(jnp.zeros(1, dtype))
            stored = sum(x.nbytes for x in state if x.ndim)
            moved = size * (3 * jnp.dtype(dtype).itemsize + 2 * stored)
            rows[-1].append(f"{moved / bandwidth / seconds[dtype, fmt]:.0%}")
    title = "One leaf of 134M: the time of one pass at copy bandwidth, over ours"
    report.table(title, ["rule", "copy, GB/s", *COLUMNS], rows)


def operators() -> None:
    def rows() -> Iterator[list[Any]]:
        for size, rule in itertools.product((2**25, 1000), RULES):
            (grad,) = timing.random_tree([(size,)])
            operator = getattr(optax_sign.ops, f"apply_{rule}")

            def step(
                state: Any, grad: Any, operator: Any = operator, rule: str = rule
            ) -> Any:
                return operator(*state, **peers.SCALARS[rule], grad=grad)

            steps = {"donated": jax.jit(step, donate_argnums=0), "eager": step}
            runners = {
                name: timing.looping(
                    fn, tuple(abs(grad) for _ in peers.arrays(rule)), grad
                )
                for name, fn in steps.items()
            }
            seconds = timing.medians(runners | peers.operators(rule, np.asarray(grad)))
            times = (seconds.get(name) for name in names)
            yield [
                rule,
                f"{size:,}",
                *(f"{t * 1e3:.3g}" if t else "absent" for t in times),
            ]

    names = "donated", "eager", "tensorflow", "mindspore"
    report.table("Operators on float32: ms", ["rule", "elements", *names], rows())


def pytorch() -> None:
    tree = timing.random_tree(trees.LARGE["one leaf"])
    runners = {
        f"ours, {fmt}": timing.optimizing(ours("adamax", fmt), tree) for fmt in FORMATS
    }
    seconds = timing.medians(runners | peers.torch_adamax(tree))
    row = [f"{t * 1e3:.3g}" for t in seconds.values()]
    report.table("AdaMax on one float32 leaf of 34M: ms", list(seconds), [row])


def flax() -> None:
    gpt = transformer.Transformer(width=512, heads=8, layers=4)
    tokens, pixels = (
        text.characters()[:130].reshape(2, 65),
        timing.random_tree([(64, 784)])[0],
    )
    key = jax.random.key(0)
    models = {
        "transformer, 13M, 128 tokens": (
            gpt.init(key),
            gpt.loss,
            tokens,
        ),
        "MLP, 0.2M, batch of 64": (
            Classifier().init(key, pixels),
            lambda params, x: optax.softmax_cross_entropy_with_integer_labels(
                Classifier().apply(params, x), jnp.arange(64) % 10
            ).mean(),
            pixels,
        ),
    }

    def training(loss: Any, batch: Any, tx: Any, params: Any) -> timing.Runner:
        def step(state: TrainState, batch: Any) -> TrainState:
            return state.apply_gradients(grads=jax.grad(loss)(state.params, batch))

        state = TrainState.create(
            apply_fn=None, params=jax.tree.map(jnp.copy, params), tx=tx
        )
        return timing.looping(
            jax.jit(step, donate_argnums=0), state, jnp.asarray(batch)
        )

    rows = (
        [
            rule,
            name,
            *speedups(race(rule, params, functools.partial(training, loss, batch))),
        ]
        for rule in RULES
        for name, (params, loss, batch) in models.items()
    )
    report.table(
        "Whole Flax training step: speed-up",
        ["rule", "model", *SPEEDUPS],
        rows,
    )


def recipes() -> dict[str, Any]:
    """Optax's two recipes, and ours for each variant."""
    clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.adamaxw(1e-3))
    ours = {
        variant: optax_sign.guarded(
            optax_sign.adamaxw(1e-3, state_format=variant[1]), 1.0
        )
        for variant in (*VARIANTS[:3], VARIANTS[-1])
    }
    return {
        ("float32", "skips"): optax.apply_if_finite(clipped, 10),
        ("float32", "clips"): clipped,
    } | ours


def guarded() -> None:
    def row(name: str, shapes: trees.Shapes, interface: str, every: int) -> list[str]:
        tree, runners = timing.random_tree(shapes), {}
        for key, tx in recipes().items():
            if every > 1:
                wrap = optax_sign.accumulated if key in VARIANTS else optax.MultiSteps
                tx = wrap(tx, every)
            run = timing.optimizing(tx, optax.tree.cast(tree, key[0]), interface)
            runners[key] = lambda steps, run=run: run(every * steps)
        skips, clips, *times = timing.medians(runners, rounds=7).values()
        cells = (f"{skips / t:.1f}, {clips / t:.1f}" for t in times)
        return [name, f"{skips * 1e3:.3g}, {clips * 1e3:.3g}", *cells]

    cases = [(name, shapes, "donated", 1) for name, shapes in TREES.items()]
    cases += [
        ("stacked layers, 4 accumulated", trees.LARGE["stacked layers"], "donated", 4),
        ("50 leaves, eager", trees.small_leaves(50), "eager", 1),
        ("ResNet-50, eager", trees.resnet50(), "eager", 1),
    ]
    report.table(
        "guarded: speed-up over optax that clips and skips, and that only clips",
        ["tree", "optax, ms", *COLUMNS[:3], COLUMNS[-1]],
        itertools.starmap(row, cases),
    )
    shapes = {"GPT-2 small": trees.gpt2(), "600 leaves": trees.small_leaves(600)}
    report.table(
        "guarded: seconds to trace and compile",
        ["tree", *(", ".join(key) for key in recipes())],
        (
            [
                name,
                *(
                    f"{timing.compiled_step(tx, shapes[name], key[0])[1]:.1f}"
                    for key, tx in recipes().items()
                ),
            ]
            for name in shapes
        ),
    )


def extras() -> None:
    def rows() -> Iterator[list[Any]]:
        for name, (dtype, fmt) in itertools.product(names, variants):
            tree = optax.tree.cast(timing.random_tree(TREES[name]), dtype)
            tx = ours("adamax", fmt)
            runners = (
                timing.optimizing(tx, tree),
                timing.optimizing(ours("adamax", fmt, nesterov=True), tree),
                timing.optimizing(ours("adamax", fmt, caution=True), tree),
                timing.optimizing(optax_sign.in_float32(tx), tree),
                timing.optimizing(tx, tree, compiler_options=wide),
            )
            without, *seconds = timing.medians(dict(enumerate(runners))).values()
            yield [name, dtype, fmt, *(f"{t / without:.2f}" for t in seconds)]

    names = [name for name in ("GPT-2 small", "untuned", "small MLP") if name in TREES]
    variants = *VARIANTS[:3], VARIANTS[-1]
    wide = {"xla_cpu_prefer_vector_width": 512}
    options = "nesterov", "caution", "in_float32", "512-bit vectors"
    header = "tree", "weights", "state", *options
    report.table("AdaMax's donated step: time with, over time without", header, rows())


def muon() -> None:
    model, runners, sizes = transformer.Transformer(8192, 128, 768, 12, 6), {}, {}
    for label in "NAdamW", "Nesterov AdaMax, 4 bytes", "Muon", "Muon with AdaMax":
        entry = study.ENTRIES[label]
        tx = entry.make(1e-3, b1=0.9, b2=0.99, weight_decay=0.01)
        tree = model.init(jax.random.key(0), entry.dtype)
        held = jax.tree.leaves((tree, jax.eval_shape(tx.init, tree)))
        sizes[label] = sum(x.size * x.dtype.itemsize for x in held) / optax.tree.size(
            tree
        )
        runners[label] = timing.optimizing(tx, tree)
    times = timing.medians(runners, rounds=3)
    report.table(
        "The study's optimizers on a decoder of 49M parameters",
        ["optimizer", "bytes of weights and state", "optimizer's step, ms"],
        (
            [label, f"{sizes[label]:.1f}", f"{times[label] * 1e3:.0f}"]
            for label in times
        ),
    )


def compiling(variant: Any, leaves: int) -> tuple[float, int]:
    """The seconds to trace and compile a step, and the peak bytes of the process."""
    tx = peers.baseline("adamax") if variant is None else ours("adamax", variant[1])
    dtype = "float32" if variant is None else variant[0]
    jnp.zeros(())  # Starts the back end.
    return timing.compiled_step(tx, trees.small_leaves(leaves), dtype)[
        1
    ], timing.peak_bytes()


def compilation() -> None:
    def rows() -> Iterator[list[Any]]:
        variants = {"optax": None, COLUMNS[0]: VARIANTS[0], COLUMNS[-1]: VARIANTS[-1]}
        for leaves, name in itertools.product((600, 2000), variants):
            seconds, peak = timing.in_own_process(compiling, variants[name], leaves)
            yield [leaves, name, f"{seconds:.1f}", f"{peak / 1e6:.0f}"]

    header = "leaves", "AdaMax", "seconds", "peak of the process, MB"
    report.table("Trace and compile, small leaves", header, rows())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--rules", nargs="+", choices=RULES, default=RULES)
    parser.add_argument("--trees", nargs="+", choices=TREES, default=TREES)
    options, rest = parser.parse_known_args()
    RULES, TREES = options.rules, {name: TREES[name] for name in options.trees}
    every = (
        guarded,
        donated,
        limit,
        undonated,
        eager,
        flax,
        compilation,
        extras,
        muon,
        operators,
        pytorch,
    )
    report.main(__doc__, *every, argv=rest)
