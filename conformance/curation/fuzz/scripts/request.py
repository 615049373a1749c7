"""What a script has to show, and so how much of the case it needs."""

from dataclasses import dataclass

from conformance.curation.fuzz.scripts.numbers import Numbers
from conformance.runner.workers.execute import Job
from conformance.spec import Array, Batch, Case
from conformance.spec.record import owner_of


class NoScript(Exception):
    """The message says why: another backend, a mode with several processes, a layer with no template."""


@dataclass(frozen=True)
class Wrong:
    """The tensor that a script checks."""

    step: int  # as in a `Place`: 0 is the state as it was set
    tensor: str  # as in a `Finding`
    expected: Array  # the oracle's, in float64 and in the spec's layout
    allowed: Array  # for each element, how far from that a right value may be
    stage: str = ""  # "setup" after step 0 is the state as a checkpoint restored it, ahead of that step


@dataclass(frozen=True)
class Request:
    job: Job
    wrong: Wrong | None
    device: str
    numbers: Numbers

    @property
    def case(self) -> Case:
        return self.job.case

    @property
    def kind(self) -> str:
        """Of the wrong tensor: "grad", "slot"."""
        return self.wrong.tensor.partition("/")[0] if self.wrong else ""

    @property
    def owner(self) -> str:
        """The parameter, buffer, input or counter that the wrong tensor belongs to."""
        return owner_of(self.wrong.tensor) if self.wrong else ""

    @property
    def slot(self) -> str:
        return self.wrong.tensor.rpartition("/")[2] if self.wrong else ""

    @property
    def batches(self) -> tuple[Batch, ...]:
        """Those up to the wrong tensor."""
        if not self.wrong:
            return self.job.inputs.batches
        return self.job.inputs.batches[: max(self.wrong.step - (self.wrong.stage == "setup"), 0)]

    @property
    def resumes_after(self) -> int:
        """The step, or 0 if the script ends before."""
        last = self.wrong.step if self.wrong else len(self.batches)
        return self.case.resume.after_step if self.case.resume and self.case.resume.after_step < last else 0

    @property
    def updates(self) -> bool:
        """Whether it takes an optimizer to get there."""
        early = self.kind in ("loss", "output", "input_grad", "grad", "buffer")
        return not early or len(self.batches) > 1 or bool(self.resumes_after)

    @property
    def differentiates(self) -> bool:
        return self.updates or self.kind not in ("loss", "output")

    @property
    def micro_batched(self) -> bool:
        return len(self.case.data.micro_batches) > 1
