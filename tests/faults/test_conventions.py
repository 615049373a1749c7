"""Several conventions on one case."""

from conformance.cases import catalogue
from conformance.faults import FAULTS
from conformance.faults.fault import planted
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.step import simulate
from conformance.runner.engine import Engine
from conformance.runner.workers.execute import Job
from conformance.spec.inputs import generate


def judged(folder, name, declared, real):
    text = "".join(f'[[convention]]\nfault = "{fault}"\nsummary = ""\n' for fault in declared)
    (folder / "ours.toml").write_text(text, "utf-8")
    job = Job(case := catalogue()[name], generate(case), "eager")
    with planted([FAULTS[real]], case) as faulty:
        record = simulate(faulty, job.inputs, Arithmetic(dtype="float32"))
    return Engine("numpy", known_bugs=folder / "ours.toml").verdict(job, record, None)


def test_a_convention_that_is_declared_twice_holds_once(tmp_path):
    flipped = "batchnorm-momentum-flipped"
    result = judged(tmp_path, "batchnorm/rows", [flipped, flipped], flipped)
    assert (result.status, len(result.conventions)) == ("convention", 1)


def test_of_two_for_one_formula_the_later_holds_and_a_failure_says_so(tmp_path):
    earlier, later = both = "adam-eps-inside-root", "adam-eps-before-correction"
    holds, fails = (judged(tmp_path, "adam/eps", both, real) for real in (later, earlier))
    assert (holds.status, [text.partition(":")[0] for text in holds.conventions]) == ("convention", [later])
    assert fails.status == "fail"
    assert f"{earlier} and {later} replace the same formula" in fails.contract[0]
