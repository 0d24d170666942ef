"""Settings for the tests and the doctests."""

import gc
import itertools
import zlib

import hypothesis
import jax
import jax.numpy as jnp
import optax
import pytest

import optax_sign
from tests.helpers import RULES

# Most users have one device, and so have these tests. tests/devices needs eight.
collect_ignore = ["tests/devices"]
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")  # Not a GPU's TF32.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")
# JAX's caches hold millions of objects, which Python would otherwise keep scanning.
gc.set_threshold(200_000, 50, 1000)


def pytest_addoption(parser):
    parser.addoption("--kinds", type=int, default=1, help="rules and formats per table")


def pytest_configure(config):
    """Compiling takes most of the time, so workers and runs share XLA's programs."""
    jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("xla")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Of a table over rules or formats, a plain run takes one kind, and CI the rest.

    Which one depends on the test's name, so a plain run still meets every kind.
    """
    tables = {}
    for item in items:
        case = item.callspec.params if hasattr(item, "callspec") else {}
        if case.get("rule") in RULES or ("rule" not in case and "fmt" in case):
            table = tables.setdefault((item.path, item.originalname), {})
            table.setdefault((case.get("rule"), case.get("fmt")), []).append(item)
    for (_, name), table in tables.items():
        kinds = list(table.values())
        first = zlib.crc32(name.encode()) % len(kinds)
        others = (kinds[first:] + kinds[:first])[config.getoption("kinds") :]
        for item in itertools.chain(*others):
            item.add_marker("thorough")


@pytest.fixture(autouse=True, scope="session")
def _doctest_imports(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, optax_sign=optax_sign)


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def lenient():
    """For tests of other libraries' code that needs JAX's usual promotion."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def unpolished():
    """For tests of how parts fit together, which LLVM's optimizer would only slow.

    XLA's own passes still run, and they decide the fusions and the memory.
    """
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def compilations():
    """A list that grows whenever XLA compiles something."""
    events = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.clear_event_listeners()
