"""Questions about the program that XLA makes of a step."""

import re

import jax
import jax.numpy as jnp
from jax import export

SHAPES = [(256, 256), (65536,), (64, 128, 3, 3)]


def assert_no_temporary(fn, donated, *args):
    quick = {"xla_backend_optimization_level": 0}  # The machine code never runs.
    compiled = jax.jit(fn, donate_argnums=donated).lower(*args).compile(quick)
    # The smallest array that has a parameter's size would take 65,536 bytes.
    assert compiled.memory_analysis().temp_size_in_bytes < 32768


def lowered(fn, platform, *args):
    return export.export(jax.jit(fn), platforms=[platform])(*args).mlir_module()


def tree(dtype):
    return [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for shape in SHAPES]


def is_reshaped(fn, *args):
    return re.search(r"new_sizes=\(\d+, \d{3,}\)", str(jax.make_jaxpr(fn)(*args)))
