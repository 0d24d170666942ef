"""All that reads jaxprs, whose details differ between versions of JAX."""

from collections.abc import Callable, Hashable
from typing import Any

import jax


def named_axes(fn: Callable[[], Any]) -> tuple[Hashable, ...]:
    """The axes of a `pmap`, `vmap` or `shard_map` over which `fn()` communicates."""

    def run() -> None:
        fn()

    try:
        effects: Any = jax.make_jaxpr(run)().effects
    except jax.errors.JAXTypeError:  # It needs concrete values, as under an eager grad.
        return ()
    names = (e.name for e in effects if type(e).__name__ == "NamedAxisEffect")
    return tuple(sorted(names, key=str))
