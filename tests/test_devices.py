"""Runs tests/devices, in a process that has eight host devices."""

import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/devices/test_*.py")), ids=lambda path: path.name
)
def test_on_eight_devices(path):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", path]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    assert subprocess.run(command, cwd=ROOT, env=env).returncode == 0
