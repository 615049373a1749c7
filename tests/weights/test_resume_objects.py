"""Runs made of ordinary objects: what is lost, and what need not be saved."""

import copy
import dataclasses
import logging
import queue
import random
import threading
import time
import uuid
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
from resumes import count, mlp, names, put, resume, subclass

from conformance.errors import InputError

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def seeded(torch):
    pass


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
    result = resume(more, after=after, kept=kept, skip=())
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
    kept = (lambda run: dict(vars(run["x"])).get("count"), lambda run, n: n and setattr(run["x"], "count", n))
    resume(**functions, kept=kept, skip=()).assert_ok()


@pytest.mark.parametrize("name", ["ema", "_ema"])
def test_an_average_kept_on_each_parameter(name):
    def after(run, loss):
        for each in run["model"].parameters():
            setattr(each, name, 0.9 * getattr(each, name, 0) + each.detach())

    assert names(resume(after=after), "lost") == {f"model.{each}.{name}" for each in mlp().state_dict()}


@dataclasses.dataclass(frozen=True)
class Cell:
    position: tuple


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

    result = resume(model=model, skip=())
    assert (result.status, "a lazy module has no weights yet" in result.untested[0]) == ("pass", True)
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
    result = resume(with_generator, before=lambda *args: (sync(*args), roll_out(*args)), skip=())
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
