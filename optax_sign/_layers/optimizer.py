"""Any elementwise transformation, one layer at a time.

It always sees the whole tree, so that its masks and labels fit. Each stack is cut to
one layer and keeps its rank. Gradients that are not wanted are zeros, and XLA drops
the work on them.
"""

import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, export, lax
from jax.tree_util import KeyPath, keystr

from optax_sign import _checks, _jaxprs, _norm, _part, _storage, _trees, _xla
from optax_sign._layers.stages import Gradients, Layers
from optax_sign._part import Part
from optax_sign._program import Values


class Trees(NamedTuple):
    """The parameters and the state as numbered leaves, in the form that `tx` knows."""

    params: Values  # Those that `init` saw.
    state: Values
    params_tree: Callable[[Values], Any]  # With None for the others.
    state_tree: Callable[[Values], Any]
    new_params: Callable[[Values], Any]  # As the caller has them.

    @classmethod
    def of(cls, tx: optax.GradientTransformation, params: Any, state: Any) -> "Trees":
        # Equinox users give `init` None for all that they do not train.
        holes = {
            name
            for ours in _trees.find(state, _storage.BY_STATE)
            for name, x in _trees.named(ours[1]).items()
            if x is None
        }
        paths, treedef = jax.tree.flatten_with_path(
            params, lambda path, _: keystr(path) in holes, is_leaf_takes_path=True
        )
        leaves = {
            i: _trees.value(x)
            for i, (path, x) in enumerate(paths)
            if keystr(path) not in holes and _may_be_trained(path, x)
        }

        def tree(others: Callable[[int], Any], some: Values) -> Any:
            return jax.tree.unflatten(
                treedef, (some.get(i, others(i)) for i in range(len(paths)))
            )

        known = functools.partial(tree, lambda i: None)
        for seen in {i: x for i, x in leaves.items() if _trees.is_float(x)}, leaves:
            fresh = jax.eval_shape(tx.init, known(seen))
            if _outline(fresh) == _outline(state):
                break
        else:
            raise TypeError(f"state does not fit tx and params. {_trees.advice(state)}")
        return cls(
            seen,
            dict(enumerate(map(_trees.value, jax.tree.leaves(state)))),
            known,
            functools.partial(rebuilt, fresh),  # NNX's own state has other boxes.
            functools.partial(tree, lambda i: paths[i][1]),
        )


def rebuilt(like: Any, leaves: Values) -> Any:
    return jax.tree.unflatten(jax.tree.structure(like), _ordered(leaves))


def _may_be_trained(path: KeyPath, x: Any) -> bool:
    """A number in a module is one of its settings, such as a dropout rate."""
    in_module = any(isinstance(key, jax.tree_util.GetAttrKey) for key in path)
    return isinstance(x, _checks.ARRAY) or (
        isinstance(x, numbers.Number) and not in_module
    )


def _outline(state: Any) -> list[tuple[str, bool]]:
    return [(name, x is None) for name, x in _trees.named(state).items()]


def _ordered(values: Values) -> list[Any]:
    return [values[i] for i in sorted(values)]


class Leaves(NamedTuple):
    """Something for each of some parameters, and of some leaves of the state."""

    params: Values
    state: Values


class Sliced:
    """Steps a layer of some stacks, or all that is in no stack."""

    def __init__(
        self,
        tx: optax.GradientTransformationExtraArgs,
        trees: Trees,
        scans: list[Layers],
    ) -> None:
        self.tx, self.trees = tx, trees
        self.whole = Leaves(trees.params, trees.state)
        # For each scan, the layers' axis in each of its arrays.
        self.axes = dict(zip(map(id, scans), self._find_axes(scans), strict=True))
        self.cut = self.whole
        for axes in self.axes.values():
            for i, axis in axes.state.items():
                if jax.typeof(trees.state[i]).sharding.spec[axis]:
                    raise ValueError(
                        "The state is sharded over its layers. Shard another axis."
                    )
            self.cut = _merged(self.cut, _layer(_picked(self.whole, axes), axes, 0))

    def stacks(self, scan: Layers) -> Leaves:
        return _picked(self.whole, self.axes[id(scan)])

    def step_layer(
        self,
        scan: Layers,
        squares: Array | None,
        stacks: Leaves,
        n: Array,
        gradients: Gradients,
    ) -> tuple[Leaves, Any]:
        axes = self.axes[id(scan)]
        # Without the fence XLA would read the stacks late, and so copy them.
        layer = _xla.fenced(lambda: _layer(stacks, axes, n))
        grads, more = gradients(layer.params)
        new = _picked(
            self._step(_merged(self.cut, layer), grads, Part(n, squares)), axes
        )

        def put(x: Array, new: Array, axis: int) -> Array:
            return lax.dynamic_update_index_in_dim(x, new.astype(x.dtype), n, axis)

        return jax.tree.map(put, stacks, new, axes), more

    def step_the_rest(
        self, grads: Values, squares: Array | None, stacks: list[Leaves]
    ) -> Leaves:
        """All that is new, given the new `stacks`."""
        rest = self._step(self.cut, grads, Part(None, squares))
        return functools.reduce(_merged, stacks, rest)

    def _step(self, old: Leaves, grads: Values, part: Part) -> Leaves:
        grads = {i: grads.get(i, _no_gradient(p)) for i, p in old.params.items()}
        tree, params = map(self.trees.params_tree, (grads, old.params))
        extra_args = {_part.KEYWORD: part._replace(grads=tree)}
        state = self.trees.state_tree(old.state)
        updates, state = self.tx.update(tree, state, params, **extra_args)
        places = self.trees.params_tree({i: i for i in grads})
        pairs = zip(
            _trees.aligned("params", places, places),
            _trees.aligned("updates", updates, places),
            strict=True,
        )
        new = {
            i: optax.apply_updates(old.params[i], u)
            for i, u in pairs
            if u is not None and _trees.is_float(old.params.get(i))
        }
        return Leaves(old.params | new, dict(enumerate(jax.tree.leaves(state))))

    def _find_axes(self, scans: list[Layers]) -> list[Leaves]:
        """Traces `tx` for any number of layers, and refuses it if that matters."""
        sizes = export.symbolic_shape(
            ", ".join(f"layers{i}" for i in range(len(scans)))
        )
        shapes = {i: list(p.shape) for i, p in self.trees.params.items()}
        for scan, size in zip(scans, sizes, strict=True):
            for stack in scan.stacks.values():
                shapes[stack.weight][stack.axis] = size
        params = {
            i: jax.ShapeDtypeStruct(shapes[i], p.dtype)
            for i, p in self.trees.params.items()
        }
        grads = {i: p for i, p in params.items() if _trees.is_float(p)}

        def step(grads: Values, old: Leaves) -> Leaves:
            squares = jnp.zeros(3, _norm.dtype_for(grads))
            return self._step(old, grads, Part(None, squares))

        try:
            state = jax.eval_shape(self.tx.init, self.trees.params_tree(params))
            old = Leaves(params, dict(enumerate(jax.tree.leaves(state))))
            traced = jax.make_jaxpr(step)(grads, old)
        except Exception as error:
            self._step(self.whole, {}, Part())  # Any other fault shows as it is.
            _refuse("cannot run without knowing their number", error)
        if culprit := _jaxprs.mixes_symbolic_axes(traced):
            _refuse(f"couples the layers, in `{culprit}`")
        axes = [Leaves(*(_axes_of(size, x) for x in old)) for size in sizes]
        is_stacked = [_is_stacked(x) for x in jax.tree.leaves(old)]
        used = _jaxprs.used_inputs(traced, is_stacked)
        if any(
            u and not _is_stacked(g)
            for g, u in zip(_ordered(grads), used, strict=False)
        ):
            _refuse("steps the layers by the gradients of other leaves")
        return axes


def _refuse(problem: str, cause: Exception | None = None) -> NoReturn:
    raise TypeError(
        f"tx must treat each layer alone, but it {problem}. To clip by the global "
        "norm or to skip bad steps, put guarded(tx, max_norm) outermost. To "
        "accumulate, pass micro_batches. Anything else that couples layers, such as "
        "LAMB, needs the plain step: jax.grad, tx.update and optax.apply_updates."
    ) from cause


def _is_stacked(x: jax.ShapeDtypeStruct) -> bool:
    return any(map(export.is_symbolic_dim, x.shape))


def _axes_of(size: Any, arrays: Values) -> dict[int, int]:
    return {i: x.shape.index(size) for i, x in arrays.items() if size in x.shape}


def _no_gradient(p: Array) -> Any:
    return (
        jnp.zeros_like(p)
        if _trees.is_float(p)
        else np.zeros(p.shape, jax.dtypes.float0)
    )


def _picked(leaves: Leaves, like: Leaves) -> Leaves:
    return Leaves(*({i: a[i] for i in b} for a, b in zip(leaves, like, strict=True)))


def _merged(old: Leaves, new: Leaves) -> Leaves:
    return Leaves(old.params | new.params, old.state | new.state)


def _layer(stacks: Leaves, axes: Leaves, n: Array | int) -> Leaves:
    return jax.tree.map(
        lambda x, axis: lax.dynamic_index_in_dim(x, n, axis), stacks, axes
    )
