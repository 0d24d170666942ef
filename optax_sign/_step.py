"""One optimizer step over a tree: its shared scalars, and the kernel on each leaf."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from optax_sign import _checks, _rounding, _storage, _trees, _xla
from optax_sign._kernel import Kernel, Verdict
from optax_sign._rounding import Dither
from optax_sign._rules import Rule
from optax_sign._storage import Format
from optax_sign._xla import Arrays

_Method = Callable[..., tuple[Array, Arrays]]


class Plan(NamedTuple):
    """What selects a compiled program. Hyper-parameters are its arguments."""

    rule: Rule
    format: Format
    stochastic: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Inputs:
    """All that a step needs but the gradients, in the form that crosses `jit`."""

    state: Any
    params: list[Array | None]  # One for each leaf of the state's trees.
    hyper: dict[str, Any]  # With the schedules' values at this step.
    seed: ArrayLike
    layer: Array | None  # If each leaf is one layer of a stack, its index.
    verdict: Verdict | None
    plan: Plan = dataclasses.field(metadata={"static": True})
    decays: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    checking: bool = dataclasses.field(metadata={"static": True})


class Leaf(NamedTuple):
    """One parameter, apart from its gradient."""

    name: str
    stored: Any  # Arrays, or None for a parameter that is None.
    p: Any  # An array, or None if `update` got no parameters.
    decays: bool
    first: ArrayLike  # The position of its first element, for the noise.


def cast(hyper: Mapping[str, Any], dtype: DTypeLike) -> dict[str, Array]:
    """Hyper-parameters as real scalars of the dtype that a rule is to work in."""
    return {k: jnp.asarray(v).real.astype(dtype).reshape(()) for k, v in hyper.items()}


class Step:
    """Made while tracing. It hands out `leaves`, steps each, and gathers the state."""

    def __init__(self, inputs: Inputs) -> None:
        self.plan, self.hyper, self.verdict = inputs.plan, inputs.hyper, inputs.verdict
        self.format = inputs.plan.format
        for name, value in self.hyper.items():
            _checks.scalar(name, value)
        self.tree = _trees.first_tree(self.format, inputs.state)
        count, self.frame = _trees.scalars(self.format, inputs.state)
        self.count = jnp.asarray(optax.safe_increment(count))
        self.new_frame = self.format.next_frame(self.frame, cast(self.hyper, "float32"))
        if self.verdict:  # So that idle words are not rewritten either.
            keep = functools.partial(jnp.where, self.verdict.live)
            self.new_frame = jax.tree.map(keep, self.new_frame, self.frame)
        params = list(map(_trees.value, inputs.params))

        def dithers_and_positions() -> Any:
            streams = _rounding.STATE_STREAM, _rounding.WEIGHT_STREAM
            firsts = [
                _rounding.first_position(i, p, inputs.layer)
                for i, p in enumerate(params)
            ]
            return [Dither.draw(count, s, inputs.seed) for s in streams], firsts

        named = _trees.stored(self.format, inputs.state)
        pairs = zip(named, params, strict=True)
        noisy = [stored[0] for (_, stored), p in pairs if stored and self._rounds(p)]
        self._dithers, firsts = _xla.precomputed(dithers_and_positions, noisy)
        self._kernels: dict[Any, Any] = {}
        self.leaves = [
            Leaf(name, stored, params[i], inputs.decays[i], firsts[i])
            for i, (name, stored) in enumerate(named)
        ]

    def kernel(self, leaf: Leaf, g: Any, part: _Method = Kernel.step) -> _Method:
        """A method of the kernel for a leaf and the dtype of its gradient, jitted.

        The first call for such a leaf works out the rule's scalars, for all to share.
        """
        dtype = _checks.widest(leaf.stored[0].dtype, g.dtype, jnp.float32)
        dtypes = jnp.finfo(dtype).dtype, update_dtype(g, leaf.p)
        key = *dtypes, leaf.decays, self._rounds_weight(leaf.p)
        if key not in self._kernels:
            kernel = self._kernel(*key)
            self._kernels[key] = {
                method: jax.jit(
                    functools.partial(_on_the_states_shards, method, kernel)
                )
                for method in (Kernel.step, Kernel.finish)
            }
        return self._kernels[key][part]

    def _kernel(
        self,
        dtype: DTypeLike,
        update_dtype: DTypeLike,
        decays: bool,
        rounds_weight: bool,
    ) -> Kernel:
        h = cast(self.hyper, dtype)
        scale = -h.pop("learning_rate") if "learning_rate" in h else jnp.ones((), dtype)
        weight_decay = h.pop("weight_decay", 0)
        state_dither, weight_dither = self._dithers
        return Kernel(
            dtype,
            update_dtype,
            self.plan.rule(scale, self.count.astype(dtype), **h),
            self.format,
            self.frame,
            self.new_frame,
            scale * weight_decay if decays else None,
            state_dither if self.format.word else None,
            weight_dither if rounds_weight else None,
            self.verdict,
        )

    def check(self, leaf: Leaf, g: Any) -> None:
        """Checks a leaf that has a gradient, but for that gradient's shape."""
        name, stored, p = leaf.name, leaf.stored, leaf.p
        if not _storage.is_trained(stored):
            _checks.untrained(name)
        if p is not None:
            _checks.like(f"params{name}", p, "its state", stored[0])
        elif self.plan.stochastic and is_half(g):
            raise ValueError(
                f"updates{name} is {g.dtype}, and such weights stop moving unless they "
                "are rounded stochastically. Call update(updates, state, params), or "
                "pass rounding='nearest' to the optimizer."
            )

    def dense(
        self, leaves: dict[int, tuple[Leaf, Array]]
    ) -> dict[int, tuple[Array, Arrays]]:
        """For each leaf and its gradient, the update and what to store."""
        calls = {}
        for i, (leaf, g) in leaves.items():
            self.check(leaf, g)
            for field, x in zip(self.format.trees, leaf.stored, strict=True):
                like = f"its parameter's state.{field}"
                _checks.like(f"updates{leaf.name}", g, like, x)
            args = leaf.stored, g, leaf.p, leaf.first
            calls[i] = functools.partial(self.kernel(leaf, g), *args)
        # A kernel that rounds is slow to compile.
        done = _xla.in_stacks(
            {i: calls[i] for i, (leaf, _) in leaves.items() if self._rounds(leaf.p)}
        )
        for i, (leaf, g) in leaves.items():
            if i not in done:
                done[i] = calls[i]()
            elif not self._rounds_weight(leaf.p):
                # Off the stack, it fuses with the caller's sum to the same last bit.
                finish = self.kernel(leaf, g, Kernel.finish)
                done[i] = finish(done[i][1], g, leaf.p, leaf.first)
        return done

    def _rounds_weight(self, p: Any) -> bool:
        return self.plan.stochastic and is_half(p)

    def _rounds(self, p: Any) -> bool:
        return self.format.word is not None or self._rounds_weight(p)

    def idle(self, leaf: Leaf) -> tuple[Array | None, Arrays | None]:
        """Likewise without a gradient. `apply_updates` needs zeros, not None."""
        stored, p = leaf.stored, leaf.p
        if stored is None:
            return None, None
        if _storage.is_trained(stored):
            stored = self.format.idle(stored, self.frame, self.new_frame)
        return no_update(p, stored[0]), stored

    def state(self, stored: list[Arrays | None]) -> Any:
        """The new state, from what is to be stored for each leaf."""
        trees = _trees.unzip(self.format.trees, stored, _trees.structure(self.tree))
        return self.format.state(self.count, **trees, **self.new_frame)


def _on_the_states_shards(
    method: _Method, kernel: Kernel, stored: Arrays, g: Array, p: Any, first: ArrayLike
) -> tuple[Array, Arrays]:
    """On an explicit mesh the state may be split more finely, as in ZeRO."""
    target = next(filter(is_split, (stored[0], g, p)), None)
    if target is None:
        return method(kernel, stored, g, p, first)
    update, stored = method(kernel, *sharded_like(target, (stored, g, p)), first)
    return sharded_like(g if p is None else p, update), stored


def no_update(p: Any, stored: Array) -> Array | None:
    """What `apply_updates` takes for a parameter that stays. A key takes only None."""
    if p is None:
        return jnp.zeros_like(stored, bool if stored.dtype == bool else jnp.float32)
    is_key = jnp.issubdtype(p.dtype, jax.dtypes.prng_key)
    return None if is_key else jnp.zeros_like(p)


def update_dtype(*arrays: Any) -> DTypeLike:
    """The wider of a gradient's and a parameter's dtype, where either may be None."""
    return _checks.widest(*(x.dtype for x in arrays if x is not None))


def is_half(x: Any) -> bool:
    return getattr(x, "dtype", None) in _checks.HALF


def is_split(x: ArrayLike | None) -> bool:
    """Whether `x` is sharded on an explicit mesh."""
    return x is not None and any(jax.typeof(x).sharding.spec)


def sharded_like(target: Array, arrays: Any) -> Any:
    """`arrays`, sharded as `target` is on an explicit mesh.

    Each reshard is opaque: fused into a loop, it could change a CPU's last bit.
    """
    sharding = jax.typeof(target).sharding
    return jax.tree.map(
        lambda x: (
            x
            if jax.typeof(x).sharding.spec == sharding.spec
            else _xla.opaque(jax.sharding.reshard(x, sharding))
        ),
        arrays,
    )
