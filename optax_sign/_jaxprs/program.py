"""A jaxpr as a flat list of operations on numbered values, of which a part can run."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Literal, Var

from optax_sign._arrays.kinds import Leaf, Tree
from optax_sign._jaxprs import questions
from optax_sign._jaxprs.questions import Closed, Values

_CALLS = "jit", "checkpoint", "remat2"
_HARMLESS = {"NamedAxisEffect", "InternalMutableArrayEffect"}
_REPEATABLE = {"DebugEffect", "OrderedDebugEffect"}


class Op(NamedTuple):
    eqn: JaxprEqn
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def effects(self) -> set[str]:
        """What it does besides computing its outputs."""
        return {type(effect).__name__ for effect in self.eqn.effects} - _HARMLESS

    @property
    def may_repeat(self) -> bool:
        return self.effects <= _REPEATABLE

    @property
    def makes_a_ref(self) -> bool:
        return any(isinstance(v.aval, jax.ref.AbstractRef) for v in self.eqn.outvars)

    def source_axis(self, axis: int) -> int:
        """The axis of its input that becomes `axis` of its result."""
        return (
            int(self.eqn.params["permutation"][axis])
            if self.name == "transpose"
            else axis
        )

    def __call__(self, *args: Leaf) -> Sequence[Leaf]:
        primitive = self.eqn.primitive
        params: Any = primitive.get_bind_params(self.eqn.params)
        functions, params = params if isinstance(params, tuple) else ((), params)
        with self.eqn.ctx.manager:
            result = primitive.bind(*functions, *args, **params)
        return result if primitive.multiple_results else [result]


class Program(NamedTuple):
    """Its inputs are the values 0, 1, 2 and so on."""

    ops: list[Op]
    constants: Values
    outputs: tuple[int, ...]
    types: Sequence[Any]  # The outputs'.

    def needed(
        self,
        wanted: Iterable[int],
        given: Collection[int] = (),
        also: Sequence[Op] = (),
    ) -> list[Op]:
        """The operations that lead from `given` to `wanted`, and to those of `also`."""
        missing, forced, ops = set(wanted), set(map(id, also)), []
        for op in reversed(self.ops):
            is_wanted = any(v in missing and v not in given for v in op.outputs)
            if is_wanted or id(op) in forced:
                ops.append(op)
                missing.update(op.inputs)
        return ops[::-1]

    def run(
        self, given: Values, wanted: Mapping[int, int], also: Sequence[Op] = ()
    ) -> Values:
        """`wanted`, with each number replaced by its value."""
        values = self.constants | given
        for op in self.needed(wanted.values(), given, also):
            results = op(*(values[v] for v in op.inputs))
            values.update(zip(op.outputs, results, strict=True))
        return {key: values[v] for key, v in wanted.items()}

    def takes_as_a_key(self, v: int) -> bool:
        """Whether a value of uint32 words, or a part of it, goes to `jax.random`."""
        words = {v}
        for op in self.ops:
            if words.intersection(op.inputs):
                inner = questions.operations([op.eqn])
                if any(eqn.primitive.name == "random_wrap" for eqn in inner):
                    return True
                pairs = zip(op.outputs, op.eqn.outvars, strict=True)
                words |= {
                    n for n, x in pairs if getattr(x.aval, "dtype", 0) == "uint32"
                }
        return False


def trace(fn: Callable[..., Tree], *args: Tree) -> tuple[Program, Tree]:
    """`fn` of arrays as a program, and the shapes of its result."""
    with jax.disable_jit(False):  # Or each scan would be unrolled.
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    return _read(jaxpr), shapes


def _read(whole: Closed) -> Program:
    numbers, ops, constants = itertools.count(), [], {}

    def fresh(variables: Sequence[Var]) -> tuple[int, ...]:
        return tuple(next(numbers) for _ in variables)

    def constant(x: Leaf) -> int:
        constants[n := next(numbers)] = x
        return n

    def inline(closed: Closed, inputs: Sequence[int]) -> tuple[int, ...]:
        jaxpr, consts = questions.opened(closed)
        names: dict[Var, int] = dict(zip(jaxpr.invars, inputs, strict=True))
        names.update(zip(jaxpr.constvars, map(constant, consts), strict=True))

        def number(v: Var | Literal) -> int:
            return constant(v.val) if isinstance(v, Literal) else names[v]

        for eqn in jaxpr.eqns:
            args = tuple(map(number, eqn.invars))
            # A checkpoint saves memory, so it stays unless it hides a scan.
            if eqn.primitive.name == "jit" or _hides_a_scan(eqn):
                results = inline(eqn.params["jaxpr"], args)
            else:
                ops.append(Op(eqn, args, results := fresh(eqn.outvars)))
            names.update(zip(eqn.outvars, results, strict=True))
        return tuple(map(number, jaxpr.outvars))

    outputs = inline(whole, fresh(whole.jaxpr.invars))
    return Program(ops, constants, outputs, whole.out_avals)


def _hides_a_scan(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _CALLS and any(
        inner.primitive.name == "scan" or _hides_a_scan(inner)
        for inner in eqn.params["jaxpr"].eqns
    )


class Scan(NamedTuple):
    """A scan's inputs are constants, carries and `xs`; its outputs carries and `ys`."""

    body: Program
    length: int
    reverse: bool
    carries: range  # Their places among the inputs.

    @classmethod
    def of(cls, op: Op) -> "Scan":
        # JAX's own counts go by other names in each version, so ranks tell them apart.
        params, eqn, body = op.eqn.params, op.eqn, op.eqn.params["jaxpr"].jaxpr

        def unstacked(outer: Sequence[Var | Literal], inner: Sequence[Var]) -> int:
            pairs = zip(outer, inner, strict=True)
            return sum(
                len(questions.shape(a)) == len(questions.shape(b)) for a, b in pairs
            )

        end = unstacked(eqn.invars, body.invars)
        carries = range(end - unstacked(eqn.outvars, body.outvars), end)
        return cls(_read(params["jaxpr"]), params["length"], params["reverse"], carries)
