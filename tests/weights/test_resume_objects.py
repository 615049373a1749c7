"""Runs made of ordinary objects: what is lost, what need not be saved, and what is the caller's."""

import array
import copy
import dataclasses
import logging
import multiprocessing
import queue
import random
import threading
import time
import uuid
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

from conformance import verify_resume
from conformance.errors import InputError

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def seeded(torch):
    pass


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))


def train(run, index):
    run["optimizer"].zero_grad()
    inputs = torch.randn(5, 3, generator=torch.Generator().manual_seed(index))
    loss = run["model"](inputs).square().mean() + 10 / (1 + index)  # it falls at every step
    loss.backward()
    run["optimizer"].step()
    return loss


def resume(more=lambda run: {}, before=None, after=None, model=mlp, kept=None):
    """A run with `more` in it. The checkpoint has the model, the optimizer and the dict `kept(run)`."""

    def build():
        run = {"model": model()}
        run["optimizer"] = torch.optim.AdamW(run["model"].parameters(), 0.01)
        run.update(more(run))
        return run

    def step(run, index):
        if before:
            before(run, index)
        loss = train(run, index)
        if after:
            after(run, loss.item())
        return loss

    def save(run, path):
        states = {name: run[name].state_dict() for name in ("model", "optimizer")}
        torch.save((states, kept and kept[0](run)), path)

    def load(run, path):
        states, extra = torch.load(path, weights_only=False)
        for name, state in states.items():
            run[name].load_state_dict(state)
        if kept:
            kept[1](run, extra)

    return verify_resume(build=build, step=step, save=save, load=load, steps=2)


def names(result, state):
    return {row.tensor for row in result.rows if row.state == state}


class Plain:
    pass


class Slotted:
    __slots__ = ("model", "run", "shadow", "unset")


class Forgetful:
    def state_dict(self):
        return {}


@dataclasses.dataclass
class Fields:
    model: object = None
    run: object = None


def nested(run):
    run["outer"] = SimpleNamespace(inner=[{"ema": Plain()}])
    return run["outer"].inner[0]["ema"]


def in_closure(run):
    holder = Plain()
    run["update"] = lambda: holder
    return holder


HOLDERS = {
    **{
        kind.__name__: (lambda run, kind=kind: run.setdefault("ema", kind()), lambda run: run["ema"])
        for kind in (Plain, Slotted, SimpleNamespace, Forgetful, Fields)
    },
    "nested": (nested, lambda run: run["outer"].inner[0]["ema"]),
    "closure": (in_closure, lambda run: run["update"]()),
    "module": (lambda run: run["model"][1], lambda run: run["model"][1]),
}
AVERAGES = {
    "tensors": (lambda: [torch.zeros(3)], lambda old, loss: [0.9 * old[0] + loss]),
    "number": (float, lambda old, loss: 0.9 * old + loss),
    "window": (lambda: deque(maxlen=2), lambda old, loss: deque([*old, loss], maxlen=2)),
    "best": (lambda: float("inf"), min),
}


@pytest.mark.parametrize(
    ("holder", "average"), [*((each, "tensors") for each in HOLDERS), *(("Plain", each) for each in AVERAGES)]
)
def test_state_in_an_ordinary_object(holder, average):
    (make, find), (start, update) = HOLDERS[holder], AVERAGES[average]

    def more(run):
        ema = make(run)
        ema.shadow, ema.run = start(), run
        if holder != "module":
            ema.model = run["model"]
        return {}

    def after(run, loss):
        find(run).shadow = update(find(run).shadow, loss)

    result = resume(more, after=after)
    assert result.status == "fail"
    assert [name for name in names(result, "lost") if "shadow" in name] == list(names(result, "lost")) != []
    kept = (lambda run: find(run).shadow, lambda run, saved: setattr(find(run), "shadow", saved))
    resume(more, after=after, kept=kept).assert_ok()


def test_an_average_keyed_by_parameter():
    def more(run):
        return {"ema": {each: each.detach().clone() for each in run["model"].parameters()}}

    def after(run, loss):
        for parameter, shadow in run["ema"].items():
            shadow.lerp_(parameter.detach(), 0.1)

    def restore(run, saved):
        run["ema"] = dict(zip(run["ema"], saved, strict=True))

    assert resume(more, after=after).diagnosis == ("lost ema: ema.#0, ema.#1, ema.#2 and 1 more",)
    assert resume(more, after=after, kept=(lambda run: list(run["ema"].values()), restore)).ok


class CsvLogger:
    def __init__(self):
        self.lines = []


def test_ordinary_company_is_no_false_alarm():
    data = torch.utils.data.TensorDataset(torch.full((8, 3), torch.nan))
    config, shared_log = SimpleNamespace(rates=[0.1], device=torch.device("cpu")), CsvLogger()

    def more(run):
        web = [Plain() for _ in range(12)]
        for each in web:
            each.others, each.optimizer = list(web), run["optimizer"]
        loader = torch.utils.data.DataLoader(data, shuffle=True)
        stats = SimpleNamespace(began=time.time_ns(), id=uuid.uuid4().hex, laps=[], resumed=False)
        logs = [logging.getLogger("run"), CsvLogger(), shared_log]
        lock, entropy = threading.Lock(), random.SystemRandom()
        return locals() | {"batches": iter(loader), "config": config}

    def after(run, loss):
        run["stats"].laps.append(uuid.uuid4().int)  # as unrepeatable as a time
        run["logs"][1].lines.append(loss)
        shared_log.lines.append(loss)

    kept = (lambda run: None, lambda run, _: setattr(run["stats"], "resumed", True))
    result = resume(more, after=after, kept=kept)
    result.assert_ok()
    assert all(word in result.notes[0] for word in ("logs.1 (CsvLogger)", "lock (lock)", "batches"))
    assert all(word in result.notes[1] for word in ("stats.id", "stats.laps"))


def test_a_loaders_own_generator_is_state():
    def more(run):
        generator = torch.Generator().manual_seed(0)
        return {"loader": torch.utils.data.DataLoader(range(9), shuffle=True, generator=generator)}

    result = resume(more, before=lambda run, index: list(run["loader"]))
    assert result.diagnosis[0].startswith("lost random state: loader.generator")


class Unfinished:
    def state_dict(self):
        raise NotImplementedError


class Prefixed:
    def state_dict(self, prefix):
        return {}


@pytest.mark.parametrize("kind", [Unfinished, Prefixed])
def test_an_object_whose_state_dict_does_not_work_is_read_by_its_attributes(kind):
    assert resume(lambda run: {"meter": kind()}).ok
    result = resume(lambda run: {"meter": kind()}, after=lambda run, loss: count(run["meter"]))
    assert names(result, "lost") == {"meter.count"}


def test_a_module_whose_state_dict_does_not_work_is_named():
    class Layer(nn.Linear):
        def state_dict(self, prefix):
            return {}

    with pytest.raises(InputError, match=r"cannot read .*Layer"):
        resume(lambda run: {"layer": Layer(1, 1)})


def count(holder):
    holder.count = vars(holder).get("count", 0) + 1


def subclass(base, *args):
    return type("Mine", (base,), {})(*args)


CARRIERS = {
    "deque": lambda: subclass(deque, [1.0]),
    "dict": lambda: subclass(dict),
    "list": lambda: subclass(list, [1.0]),
    "set": lambda: subclass(set),
    "optimizer": lambda: subclass(torch.optim.SGD, mlp().parameters()),
    "tensor": lambda: torch.ones(2),
}


@pytest.mark.parametrize("carrier", CARRIERS)
def test_an_attribute_of_a_container_or_tensor_is_state(carrier):
    functions = {"more": lambda run: {"x": CARRIERS[carrier]()}, "after": lambda run, loss: count(run["x"])}
    assert names(resume(**functions), "lost") == {"x.count"}
    kept = (lambda run: run["x"].count, lambda run, saved: setattr(run["x"], "count", saved))
    resume(**functions, kept=kept).assert_ok()


@pytest.mark.parametrize("name", ["ema", "_ema"])
def test_an_average_kept_on_each_parameter(name):
    def after(run, loss):
        for each in run["model"].parameters():
            setattr(each, name, 0.9 * getattr(each, name, 0) + each.detach())

    assert names(resume(after=after), "lost") == {f"model.{each}.{name}" for each in mlp().state_dict()}


@dataclasses.dataclass(frozen=True)
class Cell:
    position: tuple


def put(item):
    return lambda store, index: store.__setitem__(index, item(index))


STORES = {
    "objects": (lambda: np.zeros(9, object), put(lambda index: (np.ones(2), index))),
    "records": (lambda: np.zeros(9, [("seen", "f4", 2), ("reward", "i1")]), put(lambda index: (1, index))),
    "strings": (lambda: np.full(9, "old"), put(str)),
    "list to fill": (lambda: [None] * 9, put(lambda index: np.ones(2))),
    "tuples": (set, lambda store, index: store.add((index, 0))),
    "cells": (lambda: {Cell((0, 0))}, lambda store, _: store.add(Cell((store.pop().position[0] + 1, 0)))),
}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("store", STORES)
def test_collections_of_every_kind_are_read(store, nested):
    make, add = STORES[store]
    find = (lambda run: vars(run["box"])) if nested else (lambda run: run)
    functions = {
        "more": lambda run: {"box": SimpleNamespace(store=make())} if nested else {"store": make()},
        "before": lambda run, index: add(find(run)["store"], index),
    }
    result = resume(**functions)
    assert result.diagnosis[0].startswith("lost box" if nested else "lost store")
    kept = (lambda run: find(run)["store"], lambda run, saved: find(run).update(store=saved))
    result = resume(**functions, kept=kept)
    assert (result.status, result.notes) == ("pass", ())


def test_a_queue_is_read():
    result = resume(lambda run: {"waiting": queue.Queue()}, lambda run, index: run["waiting"].put(index))
    assert names(result, "lost") == {"waiting"}


def test_a_dataset_that_grows_is_state():
    def more(run):
        return {"replay": torch.utils.data.Subset(range(9), [])}

    result = resume(more, lambda run, index: run["replay"].indices.append(index))
    assert names(result, "lost") == {"replay.length"}


def test_what_cannot_be_read_is_not_called_overwritten():
    result = resume(lambda run: {"lock": None}, lambda run, index: run.update(lock=threading.Lock()))
    assert (names(result, "overwritten"), result.notes) == (set(), ("cannot see inside lock (lock)",))


def test_a_load_may_leave_a_memo_but_may_not_alter_a_setting():
    def loading(**values):
        def more(run):
            run["model"].name_or_path = "base"
            return {"stop": SimpleNamespace(patience=10, margin=0.01, start_epoch=0)}

        def load(run, _):
            run["model"].name_or_path = "checkpoint"
            vars(run["stop"]).update(values)

        return resume(more, kept=(lambda run: None, load))

    assert names(loading(patience=0.01, margin=10), "lost") == {"stop.patience", "stop.margin"}
    result = loading(start_epoch=2)
    assert result.ok
    assert result.notes == ("left out, as only save or load sets them: model.name_or_path, stop.start_epoch",)


@pytest.mark.parametrize("entry", [lambda tick: tick, np.float64, lambda tick: {"took": tick}])
def test_a_list_of_timings_need_not_be_saved(entry):
    def after(run, loss):
        run["times"].append(entry(random.SystemRandom().random()))

    resume(lambda run: {"times": []}, after=after).assert_ok()


def test_timings_do_not_excuse_their_neighbours():
    def after(run, loss):
        run["log"].append({"took": random.SystemRandom().random(), "loss": loss})

    assert names(resume(lambda run: {"log": []}, after=after), "lost") == {"log.0.loss", "log.1.loss"}


@pytest.mark.parametrize(
    ("shuffle", "draws", "status"), [(False, 0, "pass"), (True, 0, "fail"), (False, 2, "fail")]
)
def test_a_loaders_unused_seed_need_not_be_saved(shuffle, draws, status):
    begin_pass = torch.utils.data.DataLoader.__iter__

    def before(run, index):
        list(torch.utils.data.DataLoader(range(4), shuffle=shuffle))
        torch.rand(draws)  # two take as much of the stream as a seed does

    assert resume(before=before).status == status
    assert torch.utils.data.DataLoader.__iter__ is begin_pass


def test_lazy_modules():
    def model():
        return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 1))

    resume(model=model).assert_ok()
    mine = nn.LazyLinear(3, bias=False)
    mine.weight.requires_grad = False
    with pytest.raises(InputError, match=r"the same model\.0\.weight"):
        resume(model=lambda: nn.Sequential(mine, mlp()))
    assert mine.has_uninitialized_params()


def with_generator(run):
    return {"generator": mlp().bfloat16()}


def sync(run, _):
    run["generator"].load_state_dict(run["model"].state_dict())


def roll_out(run, _):
    with torch.no_grad():
        run["model"][2].bias += run["generator"](torch.ones(3, dtype=torch.bfloat16))


def test_a_generator_that_is_synced_before_use_need_not_be_saved():
    result = resume(with_generator, before=lambda *args: (sync(*args), roll_out(*args)))
    result.assert_ok()
    assert names(result, "overwritten") == {f"generator.{name}" for name in mlp().state_dict()}
    assert resume(before=lambda run, _: run.update(generator=copy.deepcopy(run["model"]))).ok
    assert resume(with_generator, before=lambda run, index: index % 2 and sync(run, index)).ok


def test_a_generator_that_is_used_before_its_sync_is_lost():
    result = resume(with_generator, before=roll_out, after=sync)
    assert result.diagnosis[0].startswith("lost parameters: generator.")

    def use_then_sync(run, index):
        stale = run["generator"][2].bias.detach().clone()
        sync(run, index)
        run["model"][2].bias.data += stale

    assert "generator.2.bias" in names(resume(with_generator, before=use_then_sync), "lost")


def test_an_overwritten_generator_is_not_blamed_for_a_lost_counter():
    def before(run, index):
        sync(run, index)
        run["count"] += 1

    result = resume(lambda run: with_generator(run) | {"count": 0}, before)
    assert (result.status, names(result, "lost")) == ("fail", {"count"})


def test_a_random_generator_that_each_step_seeds():
    def before(run, index):
        run["model"][2].bias.data += torch.randn(3, generator=run["noise"].manual_seed(index))

    assert resume(lambda run: {"noise": torch.Generator()}, before).ok


def test_a_table_that_is_filled_on_first_use():
    def before(run, index):
        if not hasattr(run["model"], "table"):
            run["model"].table = torch.arange(3)

    assert names(result := resume(before=before), "overwritten") == {"model.table"}
    assert result.ok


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
