"""Any elementwise transformation, one layer at a time.

It always sees the whole tree, so that its masks and labels fit. Each stack is cut to
one layer and keeps its rank. Gradients that are not wanted are zeros, and XLA drops
the work on them.
"""

import functools

from jax import Array, lax

from optax_sign._arrays import fences
from optax_sign._arrays.kinds import Leaf, each
from optax_sign._jaxprs.questions import Values
from optax_sign._layers.coupling import layer_axes
from optax_sign._layers.leaves import Leaves, Optimizer
from optax_sign._layers.stages import Gradients, Layers, Visit
from optax_sign._trees.extras import Part


class Sliced:
    """Steps a layer of some stacks, or all that is in no stack."""

    def __init__(
        self, optimizer: Optimizer, scans: list[Layers], squares: Array | None
    ) -> None:
        self.optimizer, self.squares = optimizer, squares
        self.axes = dict(zip(map(id, scans), layer_axes(optimizer, scans), strict=True))
        self.cut = optimizer.whole
        for axes in self.axes.values():
            self.cut = self.cut.merged(_layer(optimizer.whole.picked(axes), axes, 0))

    def stepping(self, scan: Layers) -> tuple[Visit[Leaves], Leaves]:
        """A visit that steps a layer in place, and the stacks that it starts from."""
        axes = self.axes[id(scan)]

        def visit(
            stacks: Leaves, n: Array, gradients: Gradients
        ) -> tuple[Leaves, Values]:
            def put(x: Array, new: Array, axis: int) -> Leaf:
                return lax.dynamic_update_index_in_dim(x, new.astype(x.dtype), n, axis)

            # Without the fence XLA would read the stacks late, and so copy them.
            layer = fences.fenced(lambda: _layer(stacks, axes, n))
            grads, more = gradients(layer.params)
            new = self.optimizer.step(
                self.cut.merged(layer), grads, Part(n, self.squares)
            )
            return each(put, stacks, new.picked(axes), axes), more

        return visit, self.optimizer.whole.picked(axes)

    def finish(self, stacks: list[Leaves], grads: Values) -> Leaves:
        """All that is new, from the new stacks and the other leaves' gradients."""
        rest = self.optimizer.step(self.cut, grads, Part(None, self.squares))
        return functools.reduce(Leaves.merged, stacks, rest)


def _layer(stacks: Leaves, axes: Leaves, n: Array | int) -> Leaves:
    return each(lambda x, axis: lax.dynamic_index_in_dim(x, n, axis), stacks, axes)
