"""The bound that `run.float64` measures, in PyTorch and in JAX."""

import json
import re
from functools import partial

import numpy as np
import pytest
from jax_steps import NnxNormed, classified, examples, jax, jnp, labelled, nnx, optax, through, weights

from conformance import compare, record
from conformance.errors import InputError
from conformance.steps.golden.fixture import Golden

BATCHES = list(map(examples, range(2)))


def outcome(verdict):
    return verdict.status, verdict.stage


def reach(verdict):
    return float(re.search(r"differences below (\S+) of the gradients", "\n".join(verdict.untested))[1])


def llama(
    torch,
    *,
    gate="silu",
    eps=1e-5,
    parts=1,
    is_weighed=True,
    fused=True,
    late=1.0,
    dtype=None,
    drops=0.0,
    classes=50,
):
    """A model, its optimizer and its step. The rows have unequal counts of labels."""
    nn, F = torch.nn, torch.nn.functional
    torch.manual_seed(0)
    layers = {"embed": nn.Embedding(50, 16), "norm": nn.RMSNorm(16, eps), "qkv": nn.Linear(16, 48)}
    model = nn.ModuleDict(layers | {"up": nn.Linear(16, 64), "head": nn.Linear(32, classes)})
    optimizer = torch.optim.AdamW(model.parameters())

    def losses(tokens, labels):
        x = model.embed(tokens)
        q, k, v = model.qkv(model.norm(x)).chunk(3, -1)
        scores = (q @ k.mT / 4).masked_fill(torch.ones(8, 8).triu(1).bool(), -torch.inf)
        x = x + (F.scaled_dot_product_attention(q, k, v, is_causal=True) if fused else scores.softmax(-1) @ v)
        gated, up = model.up(F.dropout(x, drops)).chunk(2, -1)
        if optimizer.state:
            up.register_hook(lambda g: g * (1 + (late - 1) * torch.arange(32).cos()).to(g.dtype))
        return F.cross_entropy(model.head(getattr(F, gate)(gated) * up).mT.float(), labels, reduction="sum")

    def step(seed):
        tokens = torch.randint(50, (4, 9), generator=torch.Generator().manual_seed(seed))
        labels, total = (
            tokens[:, 1:].masked_fill(torch.arange(8) > torch.tensor([[7], [7], [7], [6]]), -100),
            0,
        )
        for inputs, own in zip(tokens[:, :-1].chunk(parts), labels.chunk(parts), strict=True):
            with torch.autocast("cpu", dtype, enabled=bool(dtype)):
                loss = losses(inputs, own) / ((labels >= 0).sum() if is_weighed else parts * (own >= 0).sum())
            loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        return total

    return model, optimizer, step


def trained(recorder, model, optimizer, step, *, measured=False, **options):
    with recorder(model, optimizer, **options) as run:
        if measured:
            run.float64(step, 0)
        for seed in range(2):
            run.step(loss=step(seed))


@pytest.mark.parametrize(
    ("change", "stage"),
    [
        ({"fused": False, "parts": 4}, None),
        ({"gate": "gelu"}, "forward"),
        ({"parts": 2, "is_weighed": False}, "forward"),
        ({"eps": 1e-4}, "gradient"),
        ({"late": 1.05}, "gradient"),
    ],
    ids=["refactor", "GELU for SiLU", "mean of means", "eps", "in the second step"],
)
def test_the_bound_leaves_no_doubt(torch, ref, port, change, stage):
    trained(partial(record, ref), *llama(torch), measured=True)
    trained(partial(record, port), *llama(torch, **change))
    verdict = compare(ref, port)
    assert outcome(verdict) == ("fail" if stage else "pass", stage), verdict
    assert stage or 1e-7 < reach(verdict) < 1e-4


def test_a_change_in_the_second_step_of_the_same_code_is_no_pass(torch, ref, port):
    trained(partial(record, ref), *llama(torch), measured=True)
    trained(partial(record, port), *llama(torch, late=1.001))
    assert outcome(verdict := compare(ref, port)) == ("inconclusive", "gradient")
    assert "to judge step 2, start both recordings there" in verdict.advice[0]


def test_batch_norm_may_sum_its_positions_in_one_run(torch, ref, port):
    nn, images = torch.nn, torch.rand(32, 3, 48, 48)
    for folder, layout in {ref: torch.contiguous_format, port: torch.channels_last}.items():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU()).to(memory_format=layout)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(_, model=model, optimizer=optimizer):
            optimizer.zero_grad()
            (loss := model(images).mean((2, 3)).log_softmax(1)[:, 0].mean()).backward()
            optimizer.step()
            return loss

        trained(partial(record, folder), model, optimizer, step, measured=folder == ref)
    compare(ref, port).assert_ok()


def test_a_layer_shows_an_eps_that_the_gradients_cannot(torch, ref, port):
    """A softmax over many classes blurs every gradient, and no layer before it."""
    wide = partial(llama, torch, classes=20_000)
    trained(partial(record, ref), *wide(), measured=True, activations=True)
    trained(partial(record, port), *wide(eps=2e-5), activations=True)
    verdict = compare(ref, port)
    assert outcome(verdict) == ("fail", "forward")
    assert verdict.diagnosis == ("RMSNorm.eps is 2e-05 instead of 1e-05 (in norm)",)
    trained(partial(record, port), *wide(eps=2e-5))
    compare(ref, port).assert_ok()


def test_a_narrower_candidate_is_held_to_its_own_spread(torch, ref, port):
    stated = {"settings": {"precision": "bf16"}, "measured": True}
    trained(partial(record, ref), *llama(torch), measured=True)
    trained(partial(record, port), *llama(torch, dtype=torch.bfloat16), **stated)
    (verdict := compare(ref, port)).assert_ok()
    assert 0.01 < reach(verdict) < 1
    trained(partial(record, port), *llama(torch, dtype=torch.bfloat16, eps=1e-3), **stated)
    assert outcome(compare(ref, port)) == ("fail", "forward")


@pytest.mark.parametrize("drops", [0.0, 0.1])
def test_golden_steps_pass_a_refactor_and_no_small_change(torch, tmp_path, drops):
    def run(update=False, **change):
        golden = Golden(tmp_path / "test.py", "step", tmp_path / "scratch", update=update)
        trained(golden, *llama(torch, drops=drops, **change), measured=True)
        golden.finish()

    run(update=True)
    run(fused=False)
    with pytest.raises(AssertionError, match=r"stage (forward|gradient)"):
        run(eps=1e-4)


@pytest.mark.parametrize(("value", "status"), [(1e3, "inconclusive"), (-1.0, None)])
def test_a_spread_that_could_hide_anything_is_no_pass(torch, ref, port, value, status):
    trained(partial(record, ref), *llama(torch), measured=True)
    trained(partial(record, port), *llama(torch, fused=False))
    manifest = json.loads((path := ref / "float64/record.json").read_text())
    manifest["spread"]["sigmas"]["gradient"]["head.weight"] = value
    path.write_text(json.dumps(manifest))
    if status:
        assert compare(ref, port).status == status
    else:
        with pytest.raises(InputError, match="damaged"):
            compare(ref, port)


def test_a_gross_gap_within_a_wide_spread_is_no_pass(ref, port):
    in_jax(ref, measured=True)
    manifest = json.loads((path := ref / "float64/record.json").read_text())
    manifest["spread"]["sigmas"]["gradient"] = dict.fromkeys(manifest["spread"]["sigmas"]["gradient"], 0.02)
    path.write_text(json.dumps(manifest))
    in_jax(port, through(lambda x: jnp.tanh(x) + 0.15 * (x - jax.lax.stop_gradient(x))))
    assert "doubtful" in {row.state for row in compare(ref, port).rows if row.step == 1}


def in_jax(folder, loss=classified, *, measured=False, params=None, share=0.1):
    """With a running mean of the inputs, and an average that starts as the very arrays of the parameters."""
    params, stats, optimizer = params or weights(), {"mean": jnp.ones(6)}, optax.sgd(0.1)

    @jax.jit
    def step(average, params, stats, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        params = optax.apply_updates(params, optimizer.update(grads, optimizer.init(params))[0])
        return value, grads, params, {"mean": (1 - share) * stats["mean"] + share * batch[0].mean(0)}

    with record(folder, params=params, buffers=stats, settings={"optimizer": "sgd", "lr": 0.1}) as run:
        if measured:
            run.float64(step, params, params, stats, BATCHES[0])
        for batch in BATCHES:
            value, grads, params, stats = step(params, params, stats, batch)
            run.step(loss=value, grads=grads, params=params, buffers=stats, batch=batch)
    return folder


def from_sigmoid(x):
    return 2 * jax.nn.sigmoid(2 * x) - 1


def faintly_wrong(x):
    return jnp.tanh(x) + 1e-4 * (x - jax.lax.stop_gradient(x))


@pytest.mark.parametrize(
    ("change", "stage"),
    [
        ({"loss": through(from_sigmoid)}, None),
        ({"loss": through(lambda x: jnp.tanh(x * 1.0001))}, "forward"),
        ({"loss": through(faintly_wrong)}, "gradient"),
        ({"share": 0.10001}, "buffers"),
    ],
    ids=["refactor", "forward", "gradient", "buffers"],
)
@pytest.mark.parametrize("both", [False, True])
def test_a_jax_reference_measures_its_bound(ref, port, change, stage, both):
    verdict = compare(in_jax(ref, measured=True), in_jax(port, measured=both, **change))
    assert outcome(verdict) == ("fail" if stage else "pass", stage), verdict


def test_measuring_changes_nothing_in_jax_and_takes_numpy_arrays(ref, port):
    in_jax(ref, measured=True, params=jax.tree.map(np.asarray, weights()))
    assert not any(row.gap and row.step > 1 for row in compare(ref, in_jax(port)).rows)


def test_an_nnx_module_is_put_back(ref, port):
    @nnx.jit
    def step(model, optimizer, batch):
        loss, grads = nnx.value_and_grad(labelled)(model, batch)
        optimizer.update(model, grads)
        return loss, grads

    for folder in (ref, port):
        model = NnxNormed(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
        with record(folder, model, optimizer) as run:
            if folder == ref:
                run.float64(step, model, optimizer, BATCHES[0])
            for batch in BATCHES:
                loss, grads = step(model, optimizer, batch)
                run.step(loss=loss, grads=grads, batch=batch)
    (verdict := compare(ref, port)).assert_ok()
    assert all(row.score is not None for row in verdict.rows if row.stage == "buffers" and row.step == 1)


def test_a_jax_function_of_other_arrays_is_refused_and_the_recording_goes_on(ref):
    with record(ref, params=(params := weights())) as run:
        with pytest.raises(InputError, match="no gradient of the parameters that record was given"):
            run.float64(jax.grad(classified), weights(), BATCHES[0])
        run.step(loss=1.0, grads=params, params=params)
