"""The docs' snippets run, their links lead somewhere, and their layouts are true."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optax_sign
from tests.helpers import ROOT, make

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, lenient, unpolished):
    text, namespace = page.read_text(), {}
    for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        if not snippet.startswith("# Needs"):
            exec(snippet, namespace)
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_reference_names_everything_public():
    """As a whole name that opens a line of signatures, or a span of code."""
    reference = (ROOT / "docs" / "api.md").read_text()
    named = re.findall(r"^([\w.]+)\(|`([\w.]+)[`(\[]", reference, re.MULTILINE)
    public = {*optax_sign.__all__} - {"ops", "schedules"}
    public |= {"optax_sign.ops", "optax_sign.schedules"}
    public |= {f"ops.{x}" for x in vars(optax_sign.ops) if x.startswith("apply_")}
    assert public - {name for pair in named for name in pair} == set()


@pytest.mark.parametrize(
    ("rule", "fmt", "word", "mu", "nu"),
    [
        ("adamax", "16bit", 0b01111111_10000000_1_10110_1000000000, -0.75 * 3, 3),
        ("adamax", "8bit", 0b100100_10_1_1110_100, -(0.75 - 2**-15) * 3, 3),
        ("addsign", "16bit", 0b1_01111111_1000000, -1.5, None),
        ("addsign", "8bit", 0b1_101001_1, -1.5, None),
        ("addsign", "8bit", 0b1_000000_1, -(2.0**-125), None),
    ],
)
def test_layouts(rule, fmt, word, mu, nu):
    state = make(rule, fmt).init(jnp.zeros(()))
    state = state._replace(**{state._fields[1]: np.array(word, state[1].dtype)})
    moments = optax_sign.get_moments(state)
    assert_allclose(moments.mu, mu, 1e-7)
    assert moments.nu == nu
