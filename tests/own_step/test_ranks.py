"""DDP and FSDP2 on two processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_right_and_wrong_steps_on_two_ranks(torch, tmp_path):
    script = Path(__file__).with_name("data_parallel_rank.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([sys.executable, script, rank, tmp_path / "store"], env=environment) for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
