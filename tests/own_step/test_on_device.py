"""`verify_step`, `record`, golden steps and `verify_resume` on the Python device."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.full
def test_a_users_step_on_a_device_of_its_own():
    pytest.importorskip("torch")
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).with_name("on_device.py"))]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
