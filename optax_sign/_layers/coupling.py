"""Whether a transformation treats each layer alone, and where its state has layers.

A trace with a symbolic number of layers shows both.
"""

from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import export

from optax_sign._arrays import kinds, sharding
from optax_sign._jaxprs import questions
from optax_sign._jaxprs.questions import Values
from optax_sign._layers.leaves import Leaves, Optimizer, numbered
from optax_sign._layers.stages import Layers
from optax_sign._trees import align, norms
from optax_sign._trees.extras import Part


def layer_axes(optimizer: Optimizer, scans: list[Layers]) -> list[Leaves]:
    """For each scan, the axis of its layers in each array that has one."""
    sizes = export.symbolic_shape(", ".join(f"layers{i}" for i in range(len(scans))))
    whole = optimizer.whole
    shapes = {i: list(p.shape) for i, p in whole.params.items()}
    for scan, size in zip(scans, sizes, strict=True):
        for stack in scan.stacks.values():
            shapes[stack.weight][stack.axis] = size
    params = {
        i: jax.ShapeDtypeStruct(shapes[i], p.dtype) for i, p in whole.params.items()
    }
    try:
        state = jax.eval_shape(optimizer.tx.init, optimizer.tree(params))
        symbolic = Leaves(params, numbered(state))
        traced = _traced(optimizer, symbolic)
        one_layer = _formulas(optimizer, kinds.each(_one_layer, symbolic))
    except Exception as error:
        _traced(optimizer, whole)  # Any other fault shows as it is.
        _refuse("depends on their number", error)

    if culprit := questions.mixes_symbolic_axes(traced):
        _refuse(f"couples the layers, in `{culprit}`")
    used = questions.used_inputs(traced, [*map(_is_stacked, jax.tree.leaves(symbolic))])
    grads = zip(jax.tree.leaves(align.floats(params)), used, strict=False)
    if any(is_used and not _is_stacked(g) for g, is_used in grads):
        _refuse("steps the layers by the gradients of other leaves")
    axes = [Leaves(*(_axes_of(size, x) for x in symbolic)) for size in sizes]
    for i, axis in (pair for each in axes for pair in each.state.items()):
        if sharding.of(whole.state[i]).spec[axis]:
            raise ValueError(
                "The state is sharded over its layers. Shard another axis."
            )
    # Labels that read a shape may choose otherwise for one layer than for the stack.
    if one_layer != _formulas(optimizer, whole):
        _refuse("depends on their number")
    return axes


def _traced(optimizer: Optimizer, old: Leaves) -> questions.Closed:
    def step(grads: Values, old: Leaves) -> Leaves:
        squares = jnp.zeros(3, norms.dtype_for(grads))
        return optimizer.step(old, grads, Part(squares=squares))

    grads = {i: p for i, p in old.params.items() if kinds.is_float(p)}
    return jax.make_jaxpr(step)(grads, old)


def _formulas(optimizer: Optimizer, old: Leaves) -> list[int]:
    """What a step does to each array. Only shapes and dtypes go in, not shardings."""
    shapes = kinds.each(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), old)
    traced = _traced(optimizer, shapes)
    return questions.fingerprints(traced, range(len(traced.in_avals)))


def _one_layer(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    shape = [1 if export.is_symbolic_dim(n) else n for n in x.shape]
    return jax.ShapeDtypeStruct(shape, x.dtype)


def _is_stacked(x: jax.ShapeDtypeStruct) -> bool:
    return any(map(export.is_symbolic_dim, x.shape))


def _axes_of(size: object, arrays: Values) -> dict[int, int]:
    return {i: x.shape.index(size) for i, x in arrays.items() if size in x.shape}


def _refuse(problem: str, cause: Exception | None = None) -> NoReturn:
    raise TypeError(
        f"tx must treat each layer alone, but it {problem}. To clip by the global "
        "norm or to skip bad steps, put guarded(tx, max_norm) outermost. To "
        "accumulate, pass micro_batches. If labels or masks read shapes, compute them "
        "once and pass the tree. Anything else that couples layers, such as LAMB, "
        "needs the plain step: jax.grad, tx.update and optax.apply_updates."
    ) from cause
