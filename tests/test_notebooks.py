"""The install cell of each notebook. CI runs the rest, through notebooks/execute.py."""

import importlib.util
import json

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name
)
def test_install_cell_follows_the_title_and_says_what_to_edit(path, monkeypatch):
    title, cell = (
        "".join(c["source"]) for c in json.loads(path.read_text())["cells"][:2]
    )
    assert title.startswith("# ")
    exec(cell, {})
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match="Set SOURCE"):
        exec(cell, {})
