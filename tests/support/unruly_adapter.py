"""The NumPy adapter, misbehaving in the cases and modes that the environment variable UNRULY names."""

import json
import os
import signal
import time
from dataclasses import replace
from pathlib import Path

from conformance.adapter import Adapter, Mode, Unsupported
from conformance.adapters.array_api import ArrayTrainer


class Trainer(ArrayTrainer):
    def __init__(self, case, mode, device):
        super().__init__(case, mode, device)
        tricks = json.loads(os.environ.get("UNRULY", "{}"))
        self.trick = tricks.get(case.name) or tricks.get(mode)
        if self.trick == "refuse":
            raise Unsupported("there is nothing to do")
        if "UNRULY_PIDS" in os.environ:
            Path(os.environ["UNRULY_PIDS"], f"{os.getpid()} {self.trick}").touch()

    def train_step(self, batch):
        print("frameworks print, too")
        result = super().train_step(batch)
        trick, _, then = (self.trick or "").partition(", then ")
        self.trick = then or trick
        match trick:
            case "raise":
                raise RuntimeError("kernel not found")
            case "abort":
                os.write(2, b"Check failed: it holds\n" + b"    @     0x7f7c2b240634  kernel()\n" * 30)
                os.kill(os.getpid(), signal.SIGSEGV)
            case "exit":
                os._exit(7)
            case "hang":
                time.sleep(600)
            case "junk":
                return replace(result, output=None)
            case "idle":
                return replace(result, engaged=False, evidence="nothing was compiled")
            case "wrong loss":
                return replace(result, loss=result.loss + 1)
        return result


MODES = (Mode("eager"), Mode("slow", sample=("adamw/mlp",)), Mode("opt-in", sample=()))
ADAPTER = Adapter(name="unruly", build=Trainer, packages=("numpy",), modes=MODES)
