"""What is found in a training checkpoint, what is left out, and what can be selected."""

import copy
import random

import numpy as np
import pytest

from conformance import snapshot, verify_changed, verify_synced
from conformance.errors import InputError

pytestmark = pytest.mark.slow


def failed(result):
    return {row.tensor: row.state for row in result.rows if not row.ok}


@pytest.fixture
def net(torch):
    def build(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))

    return build


@pytest.fixture
def stored(torch, tmp_path):
    def save(checkpoint):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.pt"
        torch.save(checkpoint, path)
        return path

    return save


@pytest.fixture
def beside(torch, net):
    """What good checkpoints hold beside the model after some epochs, under keys that say nothing."""

    def build(epoch):
        model = net(epoch)
        optimizer = torch.optim.Adam(model.parameters())
        loss = model(torch.ones(3)).sum()
        loss.backward()
        if epoch:
            optimizer.step()
        score = torch.tensor(1 / (1 + epoch))
        return {
            "constants": {"a": torch.ones(3), "b": np.ones((3, 1, 1)), "c": {"mean": torch.ones(3, 3)}},
            "logs": {
                "a": [score] * (epoch + 1),
                "b": [np.float64(0.5)] * epoch,
                "c": [{"acc": score}] * epoch,
            },
            "curves": {
                "a": np.arange(epoch + 1.0),
                "b": {"acc": torch.arange(epoch + 1.0), "confusion": torch.eye(2).long()},
            },
            "scalars": {"loss": loss, "b": torch.tensor(epoch), "c": torch.tensor(0.5), "d": epoch},
            "best so far": {"a": score if epoch else torch.tensor(torch.inf)},
            "measures": {
                "best_loss": torch.ones((), requires_grad=True) * 2,
                "val_loss": torch.tensor(torch.nan),
                "class_iou": np.array([0.3, np.nan]),
                "metrics": {
                    "mAP_0.5": torch.ones(3),
                    "val/other": torch.tensor(torch.nan),
                    "m": torch.eye(2),
                },
                "confusion": torch.eye(2),
            },
            "statistics": {
                "a": {"obs.mean": torch.ones(3), "obs.std": torch.ones(3)},
                "pixel_mean": torch.eye(2),
            },
            "average": {"ema": torch.optim.swa_utils.AveragedModel(net(epoch + 9)).state_dict()},
            "state": {
                "a": {"g": optimizer.state_dict(), "d": [optimizer.state_dict()]},
                "b": torch.optim.lr_scheduler.StepLR(optimizer, 3).state_dict(),
                "c": torch.amp.GradScaler("cpu").state_dict(),
                "d": torch.get_rng_state(),
                "e": (np.random.get_state(), random.getstate(), np.random.MT19937(epoch).state),
            },
            "lightning": {
                "callbacks": {
                    "Best": {"monitor": "loss", "score": score, "best": {f"/a/{epoch}.ckpt": score}}
                },
                "optimizer_states": [optimizer.state_dict()],
                "hyper_parameters": {"lr": 0.1, "class_weights": torch.ones(2)},
            },
        }

    return build


@pytest.mark.parametrize("key", ["state_dict", "generator"])
@pytest.mark.parametrize(
    "kind",
    [
        "constants",
        "logs",
        "curves",
        "scalars",
        "best so far",
        "measures",
        "statistics",
        "average",
        "state",
        "lightning",
    ],
)
def test_good_checkpoints_pass_and_stale_ones_fail(key, kind, net, beside, stored):
    old, new = (stored({key: net(epoch).state_dict()} | beside(epoch)[kind]) for epoch in (0, 1))
    for sides in [(old, new), (old, net(1)), (net(0), new), (snapshot(old, digest=True), new)]:
        verify_changed(*sides).assert_ok()
    exported = stored({"model": net(1).state_dict()})
    for sides in [(new, net(1)), (net(1), new), (new, snapshot(new)), (new, exported)]:
        verify_synced(*sides).assert_ok()
    verify_synced(net(1), new, previous=old).assert_ok()
    stale = stored({key: net(0).state_dict()} | beside(1)[kind])
    assert len(failed(verify_changed(old, stale))) == len(failed(verify_synced(net(1), stale))) == 4


@pytest.mark.parametrize("key", ["metric_fc", "history_encoder", "loss", "opt", "ema", "config"])
def test_weights_count_whatever_their_key(key, net, stored, torch):
    def checkpoint(seed, other):
        return stored({"model": net(seed).state_dict(), key: other, "epoch": seed})

    pairs = [
        (net(2).state_dict(), net(3).state_dict()),
        ({"weight": torch.ones(2)}, {"weight": torch.zeros(2)}),
        (torch.nn.Parameter(torch.tensor(0.5)), torch.nn.Parameter(torch.tensor(2.0))),
    ]
    if key != "loss":  # which, if nothing marks it, is one
        pairs += [(torch.tensor(0.5, requires_grad=True), torch.tensor(2.0, requires_grad=True))]
        pairs += [(torch.eye(2), torch.ones(2, 2))]
    for one, other in pairs:
        for result in [
            verify_changed(checkpoint(0, one), checkpoint(1, one)),
            verify_synced(checkpoint(0, one), checkpoint(0, other)),
        ]:
            assert {name.partition(".")[0] for name in failed(result)} == {key}
    spoilt = checkpoint(1, {"weight": torch.full((2, 2), torch.nan)})
    assert failed(verify_changed(checkpoint(0, {"weight": torch.ones(2, 2)}), spoilt)) == {
        f"{key}.weight": "non-finite"
    }


def test_loose_arrays_are_compared_where_both_sides_have_them(net, stored, torch):
    one, other = (stored({"model": net(0).state_dict(), "std": torch.ones(3) * x}) for x in (1, torch.nan))
    assert failed(verify_synced(one, other)) == {"std": "non-finite"}
    assert "left out, as the other side has nothing of it: std" in verify_synced(one, net(0)).summary()


@pytest.mark.parametrize("key", ["obs_mean", "temperature", "loss_weights"])
def test_nan_beside_the_model_fails_unless_it_is_in_a_log(key, net, stored, torch):
    old, new = (stored({"model": net(x).state_dict(), key: torch.tensor([1, torch.nan])}) for x in (0, 1))
    result = verify_changed(old, new)
    assert failed(result) == {key: "non-finite"}
    assert f"if {key} is no weight, choose the model with select=" in result.summary()


def test_a_weight_beside_the_model_may_not_be_dropped(net, stored, torch):
    for key, weight in {
        "log_alpha": torch.zeros((), requires_grad=True),
        "W": torch.ones(5, 2),
        "avg_head": torch.nn.Linear(3, 4).state_dict(),  # as one of the model's layers, but not as the model
    }.items():
        for source in ({"model": net(0), key: weight}, stored({"model": net(0).state_dict(), key: weight})):
            result = verify_synced(source, stored({"model": net(0).state_dict()}))
            assert {(name.partition(".")[0], state) for name, state in failed(result).items()} == {
                (key, "missing")
            }


def test_what_only_looks_like_weights_fails_with_a_way_out(net, stored):
    old, new = (stored({"model": net(x).state_dict(), "replay": {"obs": np.ones((9, 4))}}) for x in (0, 1))
    assert "with select=, or let it stay still with buffers=" in verify_changed(old, new).summary()
    assert verify_changed(old, new, select="model").ok
    assert verify_changed(old, new, buffers="replay.*").ok


def test_a_model_that_the_other_checkpoint_lacks_is_missing(net, stored, torch):
    both = stored({"model": net(0).state_dict(), "head": torch.nn.Linear(2, 1, bias=False).state_dict()})
    for target in [{"model": net(0)}, stored({"model": net(0).state_dict()}), stored(net(0).state_dict())]:
        assert failed(verify_synced(both, target)) == {"head.weight": "missing"}
    assert verify_synced(both, net(0)).notes[-1].endswith("has nothing of it: head")


def test_every_array_of_a_parameter_tree_is_a_weight(normal):
    old = {"net": {"kernel": normal(3, 3)}, "log_std": normal(3), "gates": [normal(), normal()]}
    new = old | {"net": {"kernel": normal(3, 3)}}
    assert set(failed(verify_changed(old, new))) == {"log_std", "gates.0", "gates.1"}
    assert failed(verify_synced(old, {"net.kernel": old["net"]["kernel"].copy()})).keys() == {
        "log_std",
        "gates.0",
        "gates.1",
    }


def test_optax_state_is_left_out(normal):
    optax, training = pytest.importorskip("optax"), pytest.importorskip("flax.training.train_state")
    old, new = ({"dense": {"kernel": normal(3, 3)}, "cls": normal(3)} for _ in range(2))
    state = training.TrainState.create(apply_fn=None, params=new, tx=optax.adam(0.1))
    assert verify_changed({"params": old, "other": state.opt_state}, state).ok
    assert verify_synced(state, copy.deepcopy(new)).ok
    assert failed(verify_synced(state, copy.deepcopy(new) | {"cls": old["cls"]})) == {"cls": "wrong"}


@pytest.mark.parametrize("key", ["opt_state", "other"])
def test_optax_state_as_plain_dicts_is_left_out(key, normal):
    optax, flax = pytest.importorskip("optax"), pytest.importorskip("flax.serialization")
    old, new = ({"dense": {"kernel": normal(3, 3)}} for _ in range(2))
    optimizers = [optax.adafactor(0.1), optax.MultiSteps(optax.adam(0.1), 2)]
    for optimizer in optimizers + [optax.sgd(0.1, 0.9)] * (key == "opt_state"):
        state = {key: flax.to_state_dict(optimizer.init(old))}
        verify_changed(state | {"params": old}, state | {"params": new}).assert_ok()
        assert list(failed(verify_changed(state | {"params": old}, state | {"params": old}))) == [
            "params.dense.kernel"
        ]


def test_live_objects_beside_a_live_model(net, torch):
    model, average = net(0), net(1).requires_grad_(False)
    run = {"model": model, "ema": average, "x": torch.optim.Adam(model.parameters())}
    before = snapshot(run)
    model(torch.ones(3)).sum().backward()
    run["x"].step()
    average.load_state_dict(model.state_dict())
    verify_changed(before, run).assert_ok()


def test_the_model_within_a_wrappers_checkpoint(net, stored, torch):
    path = stored({"state_dict": torch.nn.ModuleDict({"backbone": net(0)}).state_dict()})
    assert verify_synced(path, net(0)).ok
    assert verify_synced(path, net(1)).status == "fail"


def test_select(net, stored, command, torch):
    old, new = (stored({"actor": net(seed).state_dict(), "critic": net(7).state_dict()}) for seed in (0, 1))
    with pytest.raises(InputError, match="actor, critic all fit the other side; choose one with select"):
        verify_synced(new, net(1))
    assert verify_synced(new, net(1), previous=net(0), select="actor").ok
    assert verify_synced(net(1), new, previous=old, select="actor").ok
    assert verify_synced(snapshot(new, select="actor"), net(1)).ok
    assert verify_synced(new, torch.nn.ModuleDict({"actor": net(1), "critic": net(2)}), select="actor").ok
    assert verify_synced(new, net(1), select="critic").status == "fail"
    assert [row.tensor for row in verify_synced(old, new, select=["critic.0", "critic.1.w*"]).rows] == [
        "critic.0.weight",
        "critic.0.bias",
        "critic.1.weight",
    ]
    assert command("synced", old, new, "--select", "critic").exit_code == 0
    assert [command("changed", old, new, "--select", key).exit_code for key in ("actor", "critic")] == [0, 1]
    with pytest.raises(InputError, match="'actr'; did you mean 'actor'"):
        verify_synced(old, new, select=["critic", "actr"])
    with pytest.raises(InputError, match="select: expected a key"):
        snapshot(old, select=3)


@pytest.mark.parametrize("key", ["actor", "model"])
def test_another_model_does_not_stand_in_for_the_selected_one(key, net, stored):
    both, one = stored({key: net(0).state_dict(), "critic": net(1).state_dict()}), {key: net(1)}
    for check in (verify_changed, verify_synced):
        for sides in [(both, one), (snapshot(one), both)]:
            with pytest.raises(InputError, match="a side that lacks the selected key keeps its own"):
                check(*sides, select="critic")
    assert set(failed(verify_synced(both, {key: net(0)}, select=[key, "critic"])).values()) == {"missing"}
    assert verify_synced(snapshot(both, select="critic"), one).ok


@pytest.mark.parametrize("argument", ["frozen", "buffers", "select"])
def test_globs_are_strings_or_none(argument, net):
    assert verify_changed(net(0), net(1), **{argument: None}).ok
    for wrong in (net(0), net(0)[0], net(0).parameters(), 3):
        with pytest.raises(InputError, match=f"{argument}: expected a key or a glob"):
            verify_changed(net(0), net(1), **{argument: wrong})


def test_a_selected_key_may_also_be_a_layer_of_the_model(net, stored, torch):
    model = torch.nn.ModuleDict({"model": net(0), "head": net(1)})
    result = verify_synced(
        stored({"model": model.state_dict(), "other": net(2).state_dict()}), model, select="model"
    )
    assert (result.status, len(result.rows)) == ("pass", 8)


@pytest.mark.parametrize("digest", [False, True])
def test_a_snapshot_holds_no_path(digest, net, stored, torch, tmp_path):
    callbacks = {"Best": {"monitor": "loss", "best": {str(tmp_path / "1.ckpt"): torch.tensor(0.5)}}}
    scores = {str(tmp_path / "1.pt"): torch.ones(2), tmp_path.as_posix(): torch.ones((), requires_grad=True)}
    extras = {
        "callbacks": callbacks,
        "rng": torch.get_rng_state(),
        "top": scores,
        str(tmp_path): torch.ones(()),
    }
    path = stored({"state_dict": net(0).state_dict()} | extras)
    for source in (path, tmp_path):
        taken = snapshot(source, digest=digest)
        taken.save(tmp_path / "taken")
        assert tmp_path.name.encode() not in (tmp_path / "taken").read_bytes()
        assert "left out as training state: callbacks, rng" in verify_synced(net(0), taken).summary()


@pytest.mark.parametrize(
    "wrap", [iter, list, tuple, lambda pairs: dict(pairs).items(), lambda pairs: {"model": pairs}]
)
def test_named_tensors_are_sources(wrap, net):
    assert verify_synced(wrap(net(0).named_parameters()), net(0)).ok
    assert len(failed(verify_synced(net(0), wrap(net(1).named_parameters())))) == 4
    model = net(0)
    model[0].requires_grad_(False)
    before = snapshot(wrap(model.named_parameters()))
    model[1].load_state_dict(net(1)[1].state_dict())
    assert verify_changed(before, wrap(model.named_parameters())).ok


def test_named_tensors_that_cannot_be_read(normal):
    pairs = iter([("w", normal(2))])
    with pytest.raises(InputError, match="target: holds no tensors; an iterator can be read only once"):
        verify_synced(pairs, pairs)
    with pytest.raises(InputError, match="two tensors are named 'w'"):
        snapshot([("w", normal(2)), ("w", normal(2))])
