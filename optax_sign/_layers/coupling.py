"""Whether a transformation treats each layer alone, and where its state has layers.

A trace with a symbolic number of layers shows both.
"""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import export

from optax_sign import _jaxprs, _norm, _trees
from optax_sign._layers.leaves import Leaves, Optimizer, numbered
from optax_sign._layers.stages import Layers
from optax_sign._part import Part
from optax_sign._program import Values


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
        traced, summary = _traced(optimizer, symbolic)
    except Exception as error:
        _traced(optimizer, whole)  # Any other fault shows as it is.
        _refuse("depends on their number", error)

    if culprit := _jaxprs.mixes_symbolic_axes(traced):
        _refuse(f"couples the layers, in `{culprit}`")
    used = _jaxprs.used_inputs(traced, [*map(_is_stacked, jax.tree.leaves(symbolic))])
    grads = zip(jax.tree.leaves(_trees.floats(params)), used, strict=False)
    if any(is_used and not _is_stacked(g) for g, is_used in grads):
        _refuse("steps the layers by the gradients of other leaves")
    axes = [Leaves(*(_axes_of(size, x) for x in symbolic)) for size in sizes]
    for i, axis in (pair for each in axes for pair in each.state.items()):
        if jax.typeof(whole.state[i]).sharding.spec[axis]:
            raise ValueError(
                "The state is sharded over its layers. Shard another axis."
            )
    # A symbol equals no number, so a mask that asks for one silently takes another way.
    if summary != _traced(optimizer, whole)[1]:
        _refuse("depends on their number")
    return axes


def _traced(optimizer: Optimizer, old: Leaves) -> tuple[Any, Any]:
    """A step's jaxpr, and a summary of it that does not show the shapes."""
    masks: list[Any] = []

    def step(grads: Values, old: Leaves) -> Leaves:
        squares = jnp.zeros(3, _norm.dtype_for(grads))
        return optimizer.step(old, grads, Part(squares=squares, masks=masks))

    grads = {i: p for i, p in old.params.items() if _trees.is_float(p)}
    traced = jax.make_jaxpr(step)(grads, old)
    return traced, (masks, _jaxprs.arithmetic(traced))


def _is_stacked(x: jax.ShapeDtypeStruct) -> bool:
    return any(map(export.is_symbolic_dim, x.shape))


def _axes_of(size: Any, arrays: Values) -> dict[int, int]:
    return {i: x.shape.index(size) for i, x in arrays.items() if size in x.shape}


def _refuse(problem: str, cause: Exception | None = None) -> NoReturn:
    raise TypeError(
        f"tx must treat each layer alone, but it {problem}. To clip by the global "
        "norm or to skip bad steps, put guarded(tx, max_norm) outermost. To "
        "accumulate, pass micro_batches. If a mask or labels read shapes, compute them "
        "once and pass the tree. Anything else that couples layers, such as LAMB, "
        "needs the plain step: jax.grad, tx.update and optax.apply_updates."
    ) from cause
