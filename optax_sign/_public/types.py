"""Types that tell a type checker what our functions return."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, Self

import optax

from optax_sign._arrays.kinds import Tree


class _Update[State](Protocol):
    def __call__(
        self, updates: Tree, state: State, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, State]: ...


class Transformation[State](optax.GradientTransformationExtraArgs):
    """An optax transformation whose state has a known type."""

    init: Callable[[Tree], State]  # type: ignore[assignment]
    update: _Update[State]  # type: ignore[assignment]

    if TYPE_CHECKING:

        def __new__(
            cls, init: Callable[[Tree], State], update: _Update[State]
        ) -> Self: ...


class LayerwiseStep[Params, **Args, Result](Protocol):
    """The step for a loss of `(params, *args) -> result`."""

    def __call__[State](
        self, params: Params, state: State, /, *args: Args.args, **kwargs: Args.kwargs
    ) -> tuple[Params, State, Result]: ...
