"""What two builds share is the caller's, and is left as it was."""

import array
import multiprocessing
import queue
import random
from types import SimpleNamespace

import numpy as np
import pytest
from resumes import count, mlp, names, put, resume, subclass, train

from conformance.errors import InputError

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def seeded(torch):
    pass


def aliased(weight):
    layer = nn.Linear(3, 3)
    layer.weight = nn.Parameter(weight)
    return layer


def with_statistics(mine):
    norm = nn.BatchNorm1d(3)
    norm.running_mean = mine.norm.running_mean[:]
    return nn.Sequential(norm, mlp())


def with_moments(run, mine):
    run["optimizer"].state[run["model"][0].weight] = dict(mine.optimizer.state[mine.model[0].weight])
    return {}


SHARED = {
    "backbone": lambda mine: {"model": lambda: nn.Sequential(mine.model, nn.Linear(3, 1))},
    "backbone in eval": lambda mine: {"model": lambda: nn.Sequential(mine.teacher, nn.Linear(3, 1))},
    "data": lambda mine: {"model": lambda: aliased(mine.model[0].weight.data[:3])},
    "from_numpy": lambda mine: {"model": lambda: aliased(torch.from_numpy(mine.array[::1]))},
    "statistics": lambda mine: {"model": lambda: with_statistics(mine)},
    "frozen norm": lambda mine: {"model": lambda: nn.Sequential(mine.norm, mlp())},
    "moments": lambda mine: {"more": lambda run: with_moments(run, mine)},
    "only the optimizer": lambda mine: {
        "more": lambda run: {"other": torch.optim.SGD(mine.model.parameters())}
    },
    "view": lambda mine: {"more": lambda run: {"ema": SimpleNamespace(shadow=[mine.array[::-1]])}},
    "generator": lambda mine: {"more": lambda run: {"noise": np.random.Generator(mine.bits)}},
    "iterator": lambda mine: {"more": lambda run: {"batches": mine.batches}},
    "queue": lambda mine: {"more": lambda run: {"batches": mine.queue}},
    "scaler": lambda mine: {"more": lambda run: {"scaler": mine.scaler}},
}


@pytest.fixture
def mine():
    run = {"model": (model := mlp()), "optimizer": torch.optim.AdamW(model.parameters())}
    train(run, 0)
    return SimpleNamespace(
        **run,
        teacher=mlp().eval(),
        norm=nn.BatchNorm1d(3).requires_grad_(False),
        array=np.ones((3, 3), np.float32),
        bits=np.random.PCG64(0),
        batches=iter(range(99)),
        queue=queue.SimpleQueue(),
        scaler=torch.amp.GradScaler("cpu"),
    )


@pytest.mark.parametrize("what", SHARED)
def test_shared_state_is_an_error_before_any_step(what, mine):
    with pytest.raises(InputError, match=r"build\(\) returned the same"):
        resume(**SHARED[what](mine), before=lambda run, index: pytest.fail("a step ran"))


def test_shared_constants_are_allowed(mine):
    table, data = torch.ones(3), torch.randn(9, 3)
    backbone = nn.Sequential(mlp(), mine.norm).requires_grad_(False).eval()

    def model():
        made = nn.Sequential(backbone, nn.Linear(3, 3))
        made.register_buffer("table", table)
        return made

    def more(run):
        schedule = lambda step: mine.array[0, 0]  # noqa: E731
        return {"data": data, "teacher": mine.teacher, "seeded": torch.manual_seed(0), "schedule": schedule}

    def before(run, index):
        with torch.no_grad():
            run["model"][1].bias += run["teacher"](run["data"][index])

    resume(more, before, model=model).assert_ok()


def test_a_shared_samplers_weights_are_data():
    sampler = torch.utils.data.WeightedRandomSampler([1.0] * 4, 4)
    loader = torch.utils.data.DataLoader(range(4), sampler=sampler)
    resume(lambda run: {"loader": loader}).assert_ok()


def counted(holder):
    holder.count = 0
    return holder


def loader_of(dataset):
    return torch.utils.data.DataLoader(dataset, sampler=torch.utils.data.DistributedSampler(dataset, 1, 0))


def filled_queue():
    waiting = queue.Queue()
    waiting.queue.extend(range(20))
    return waiting


# How to make it, how a step changes it, and how to look at it.
LENT = {
    "objects": (lambda: np.zeros(9, object), put(str), list),
    "in objects": (lambda: np.array([[], None], object), lambda x, index: x[0].append(index), list),
    "array": (lambda: array.array("d", [1]), array.array.append, list),
    "ctypes": (lambda: multiprocessing.Array("d", 9), put(float), list),
    "dict's attribute": (lambda: counted(subclass(dict)), lambda x, _: count(x), vars),
    "tensor's attribute": (lambda: counted(torch.ones(2)), lambda x, _: count(x), vars),
    "dataset": (lambda: loader_of([0]), lambda x, index: x.dataset.append(index), lambda x: x.dataset),
    "epoch": (lambda: loader_of([0]), lambda x, index: x.sampler.set_epoch(index), lambda x: x.sampler.epoch),
    "queue": (filled_queue, lambda x, _: x.get(), lambda x: x.queue),
}


@pytest.mark.parametrize("what", LENT)
def test_shared_objects_of_every_kind_are_put_back(what):
    make, change, look = LENT[what]
    lent = make()
    was = repr(look(lent))
    with pytest.raises(InputError, match="the run changed it; that is undone"):
        resume(lambda run: {"get": lambda: lent}, lambda run, index: change(run["get"](), index))
    assert repr(look(lent)) == was


def test_a_counter_that_a_step_adds_to_a_shared_object_is_no_clock():
    lent = subclass(dict)
    result = resume(lambda run: {"meter": lent}, lambda run, index: count(run["meter"]))
    assert (names(result, "lost"), vars(lent)) == ({"meter.count"}, {})


CHANGES = {
    "in place": lambda run: run["kept"].table.add_(1),
    "numpy": lambda run: run["kept"].array.fill(7),
    "other memory": lambda run: setattr(run["kept"].table, "data", torch.zeros(2)),
    "train mode": lambda run: run["kept"].norm.train()(torch.randn(4, 3)),
    "gradient": lambda run: run["kept"].teacher(torch.ones(3)).sum().backward(),
    "counter": lambda run: setattr(run["kept"], "count", run["kept"].count + 1),
    "list": lambda run: run["kept"].seen.append(1),
    "captured generator": lambda run: run["draw"](),
}


@pytest.mark.parametrize("interrupted", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_what_a_step_changes_unforeseen_is_put_back(change, interrupted, mine):
    kept = SimpleNamespace(table=torch.ones(3), array=mine.array, count=0, seen=[])
    kept.norm, kept.teacher, noise = mine.norm.eval(), mine.teacher, random.Random(0)

    def state():
        grads = [each.grad for each in kept.teacher.parameters()]
        return repr((kept, kept.norm.state_dict(), kept.norm.training, grads, noise.getstate()))

    def before(run, index):
        CHANGES[change](run)
        if interrupted:
            raise KeyboardInterrupt

    was = state()
    with pytest.raises(KeyboardInterrupt if interrupted else InputError):
        resume(lambda run: {"kept": kept, "draw": lambda: noise.random()}, before)
    assert state() == was
