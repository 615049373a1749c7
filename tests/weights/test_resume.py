import itertools
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest

from conformance import verify_resume
from conformance.errors import InputError


def lost_parts(result):
    return {row.group for row in result.rows if row.state == "lost"}


@pytest.fixture
def loop(torch):
    """The four functions of a PyTorch loop whose checkpoint forgets one part."""
    nn = torch.nn

    def build():
        model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)  # no effect for long after the check
        return model, optimizer, scheduler, torch.amp.GradScaler("cpu")

    def step(run, index):
        model, optimizer, scheduler, scaler = run
        loss = model(torch.randn(6, 3, generator=torch.Generator().manual_seed(index))).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        return loss

    def save(run, path):
        torch.save([*(part.state_dict() for part in run), torch.get_rng_state()], path)

    def forgetting(part):
        def load(run, path):
            weights, *states, rng = torch.load(path)
            kinds = {"parameters": run[0].named_parameters(), "buffers": run[0].named_buffers()}
            run[0].load_state_dict(weights | dict(kinds.get(part, ())))
            for name, holder, state in zip(
                ["optimizer", "scheduler", "scaler"], run[1:], states, strict=True
            ):
                if name != part:
                    holder.load_state_dict(state)
            if part != "random state":
                torch.set_rng_state(rng)

        return {"build": build, "step": step, "save": save, "load": load}

    return forgetting


def test_a_whole_resume_passes(loop):
    result = verify_resume(**loop(None))
    result.assert_ok()
    assert {row.step for row in result.rows if row.tensor == "output"} == {4, 5, 6}


@pytest.mark.parametrize(
    "part", ["parameters", "buffers", "optimizer", "scheduler", "scaler", "random state"]
)
def test_the_lost_part_is_named(part, loop):
    result = verify_resume(**loop(part))
    assert (result.status, lost_parts(result)) == ("fail", {part})
    assert result.diagnosis[0].startswith(f"lost {part}: ")
    next_loss = next(row for row in result.rows if row.tensor == "output")
    assert next_loss.ok == (part not in ("parameters", "random state"))


@pytest.mark.parametrize("name", ["build", "step", "save", "load"])
def test_a_function_with_other_arguments_is_named(name, loop):
    with pytest.raises(InputError, match=rf"cannot call {name}\("):
        verify_resume(**loop(None) | {name: lambda run: None})


def test_the_callers_random_streams_are_left_alone(loop, torch):
    def draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        between()
        return random.random(), np.random.rand(), torch.rand(1).item()

    def noisy_step(run, index):
        random.random(), np.random.rand(), torch.rand(1)
        raise KeyboardInterrupt

    def interrupted():
        with pytest.raises(KeyboardInterrupt):
            verify_resume(**loop(None) | {"step": noisy_step})

    assert draws(lambda: None) == draws(lambda: verify_resume(**loop(None))) == draws(interrupted)


def test_the_callers_model_is_never_stepped(loop, torch):
    functions = loop(None)
    mine = functions["build"]()
    weight = mine[0][0].weight.clone()
    with pytest.raises(InputError, match=r"build\(\) returned the same .*Sequential"):
        verify_resume(**functions | {"build": lambda: list(mine)})
    assert torch.equal(mine[0][0].weight, weight)


def save_all(run, path):
    path.write_bytes(pickle.dumps(vars(run)))


def load_all(run, path):
    vars(run).update(pickle.loads(path.read_bytes()))


def descend(run, index):
    run.weights = run.weights - 0.1 * run.noise.standard_normal(3)


def plain(**changes):
    def build():
        return SimpleNamespace(weights=np.ones(3), noise=np.random.default_rng(0))

    return verify_resume(**{"build": build, "step": descend, "save": save_all, "load": load_all} | changes)


def test_the_callers_arrays_are_never_stepped():
    mine = np.ones(3)
    with pytest.raises(InputError, match="the same weights twice"):
        plain(build=lambda: SimpleNamespace(weights=mine, noise=np.random.default_rng(0)))


def test_the_callers_data_may_be_shared():
    data = np.ones((9, 3))

    def step(run, index):
        run.weights += run.data[index]

    assert plain(build=lambda: SimpleNamespace(weights=np.ones(3), data=data), step=step).ok
    with pytest.raises(InputError, match="the same weights twice, or the same memory"):
        plain(build=lambda: SimpleNamespace(weights=data[0], data=np.ones((9, 3))), step=step)


def test_a_generator_that_the_run_holds():
    def load_weights(run, path):
        run.weights = pickle.loads(path.read_bytes())["weights"]

    assert plain().ok
    assert plain(load=load_weights).diagnosis == ("lost random state: noise",)


def test_a_step_that_seeds_itself_needs_no_saved_generator():
    def step(run, index):
        np.random.seed(index)
        run.weights = run.weights + np.random.rand(3)
        run.best = float("nan")  # a setting, not a weight

    assert plain(step=step).ok


def test_state_that_cannot_be_seen_is_caught_by_the_steps():
    def step(run, index):
        run.weights = run.weights + next(run.batches)

    result = plain(
        build=lambda: SimpleNamespace(weights=np.ones(3), batches=itertools.count(1)),
        step=step,
        save=lambda run, path: path.write_bytes(run.weights.tobytes()),
        load=lambda run, path: setattr(run, "weights", np.frombuffer(path.read_bytes())),
    )
    assert result.status == "fail"
    assert result.diagnosis[0].startswith("lost hidden state")
    assert result.notes == ("cannot see inside batches (count)",)


def test_a_checkpoint_in_lower_precision_loses_the_parameters():
    def load(run, path):
        load_all(run, path)
        run.weights = run.weights.astype(np.float32).astype(np.float64)

    assert lost_parts(plain(load=load)) == {"parameters"}


def test_a_save_that_alters_the_run_is_caught():
    def save(run, path):
        run.weights = run.weights.round(2)
        save_all(run, path)

    assert plain(save=save).status == "fail"


def test_nothing_vacuous_passes():
    def unrepeatable(run, index):
        run.weights = run.weights + random.SystemRandom().random()

    def explode(run, index):
        run.weights = run.weights * np.nan

    assert plain(step=unrepeatable).status == "inconclusive"
    assert plain(step=lambda run, index: 0.5).status == "inconclusive"
    assert plain(step=lambda run, index: setattr(run, "count", index)).status == "inconclusive"
    assert plain(step=explode).diagnosis == ("NaN in the run that never stopped: weights",)
    with pytest.raises(InputError, match="only on the second step"):
        plain(steps=1)


@pytest.mark.parametrize(
    ("forgotten", "parts"), [(None, set()), ("opt_state", {"optimizer"}), ("key", {"random state"})]
)
def test_optax(forgotten, parts):
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    adam = optax.adam(optax.linear_schedule(0.1, 0, 100))

    def build():
        params = {"w": jax.numpy.ones(3)}
        return {"params": params, "opt_state": adam.init(params), "key": jax.random.PRNGKey(0)}

    @jax.jit
    def advance(run):
        key, subkey = jax.random.split(run["key"])
        updates, state = adam.update({"w": jax.random.normal(subkey, (3,))}, run["opt_state"])
        return {"params": optax.apply_updates(run["params"], updates), "opt_state": state, "key": key}

    def load(run, path):
        run.update({key: value for key, value in pickle.loads(path.read_bytes()).items() if key != forgotten})

    result = verify_resume(
        build=build,
        step=lambda run, index: run.update(advance(run)),
        save=lambda run, path: path.write_bytes(pickle.dumps(jax.device_get(run))),
        load=load,
    )
    assert (result.ok, lost_parts(result)) == (not parts, parts)


@pytest.mark.parametrize("part", [None, "optimizer", "buffers", "random state"])
def test_flax_nnx(part):
    nnx, optax = pytest.importorskip("flax.nnx"), pytest.importorskip("optax")
    forgotten = {"optimizer": nnx.OptState, "buffers": nnx.BatchStat, "random state": nnx.RngState}.get(
        part, False
    )

    def build():
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    def load(run, path):
        nnx.update(run, nnx.filter_state(pickle.loads(path.read_bytes()), nnx.Not(forgotten)))

    @nnx.jit
    def step(run, index):
        inputs = np.arange(12.0).reshape(4, 3) + index
        run[1].update(run[0], nnx.grad(lambda model: (model(inputs) ** 2).sum())(run[0]))

    result = verify_resume(
        build=build,
        step=step,
        save=lambda run, path: path.write_bytes(pickle.dumps(nnx.state(run))),
        load=load,
    )
    assert (result.ok, lost_parts(result)) == (part is None, {part} - {None})


def test_the_callers_jax_arrays_may_be_shared_and_survive_donation():
    jax = pytest.importorskip("jax")
    mine = jax.numpy.arange(3.0) + 1
    halve = jax.jit(lambda weights: weights / 2, donate_argnums=0)
    result = plain(
        build=lambda: SimpleNamespace(weights=mine),
        step=lambda run, index: setattr(run, "weights", halve(run.weights)),
    )
    assert (result.status, mine.tolist()) == ("pass", [1, 2, 3])


def test_the_callers_nnx_variables_are_never_stepped():
    nnx = pytest.importorskip("flax.nnx")
    mine = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    for build in (lambda: nnx.Sequential(mine), lambda: nnx.merge(*nnx.split(mine))):
        with pytest.raises(InputError, match=r"kernel \(Param\)"):
            plain(build=build)


@pytest.mark.megengine
@pytest.mark.parametrize("restored", [["model", "solver"], ["model"]])
def test_megengine(restored):
    import megengine as mge

    def build():
        model = mge.module.Sequential(mge.module.Linear(3, 4), mge.module.BatchNorm1d(4))
        return {"model": model, "solver": mge.optimizer.Adam(model.parameters(), lr=0.01)}

    def step(run, index):
        inputs = mge.Tensor(np.random.default_rng(index).standard_normal((6, 3), np.float32))
        with mge.autodiff.GradManager().attach(run["model"].parameters()) as gradients:
            loss = ((run["model"](inputs) - 1) ** 2).mean()
            gradients.backward(loss)
        run["solver"].step().clear_grad()
        return loss

    def load(run, path):
        for name in restored:
            run[name].load_state_dict(mge.load(str(path))[name])

    def save(run, path):
        mge.save({name: part.state_dict() for name, part in run.items()}, str(path))

    result = verify_resume(build=build, step=step, save=save, load=load)
    assert (result.ok, lost_parts(result)) == (
        (True, set()) if "solver" in restored else (False, {"optimizer"})
    )
