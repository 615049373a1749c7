"""Dropout, experts and a chunked loss run as their modes say, and a mistake in one of them shows."""

import pytest
from harness import check_here
from patching import Patch, around, assert_caught

from conformance import spec
from conformance.adapters.chunks import chunk_size
from conformance.cases import catalogue
from conformance.spec.inputs import generate

WITH_EXPERTS = [name for name in catalogue() if name.startswith("experts/")]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def functional(torch):
    if not hasattr(torch.nn.functional, "linear_cross_entropy"):
        pytest.skip("this torch has no linear_cross_entropy")
    return torch.nn.functional


def test_a_checkpoint_that_draws_its_mask_again_fails(torch, monkeypatch):
    from conformance.adapters.torch import modes

    assert check_here("torch", "dropout/mlp", "checkpointed").status == "pass"
    forgetful = around(modes, "checkpoint", lambda run, *x, **y: run(*x, **y, preserve_rng_state=False))
    forgetful(monkeypatch)
    result = check_here("torch", "dropout/mlp", "checkpointed")
    assert (result.status, result.stage) == ("fail", "gradient")


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_grouped_mm_runs_the_experts_whose_sizes_it_takes(torch, name):
    from conformance.adapters.torch import ADAPTER

    case = catalogue()[name]
    trainer, inputs = ADAPTER.build(case, "eager", "cpu"), generate(case)
    trainer.set_state(inputs.state)
    with torch.autograd.profiler.profile() as profile:
        trainer.train_step(inputs.batches[0])
    calls = sum(event.name == "aten::_grouped_mm" for event in profile.function_events)
    # Each of the two projections has one product and two gradients. It refuses a hidden size of 7.
    passes = (2 if name.endswith("two-blocks") else 1) * len(inputs.batches[0].micro_batches)
    assert calls == (0 if name == "experts/odd-sizes" else 6 * passes)


@pytest.mark.parametrize("name", ["experts/odd-sizes", "experts/bf16-weights"])
def test_ragged_dot_runs_the_experts(name, monkeypatch):
    jax = pytest.importorskip("jax")
    from conformance.adapters.jax import ADAPTER

    class TracedError(Exception):
        pass

    case = catalogue()[name]
    trainer, inputs = ADAPTER.build(case, "jit", "cpu"), generate(case)
    backward = trainer.backward

    def trace(*arguments):
        raise TracedError(str(jax.make_jaxpr(backward)(*arguments)))

    trainer.set_state(inputs.state)
    monkeypatch.setattr(trainer, "backward", trace)
    with pytest.raises(TracedError) as program:
        trainer.train_step(inputs.batches[0])
    assert str(program.value).count("ragged_dot_general[") == 6


def test_the_last_chunk_is_always_shorter():
    assert all(tokens % chunk_size(tokens) and chunk_size(tokens) < tokens for tokens in range(3, 200))


def test_torch_takes_the_logits_a_chunk_at_a_time(torch, functional, monkeypatch):
    case, rows = catalogue()["loss/ignored-labels"], []
    classes = spec.output_shape(case.model, case.data.shape)[-1]

    def noting(mm, first, second, **options):
        rows.extend([len(first)] * (second.shape[1] == classes))
        return mm(first, second, **options)

    around(torch, "mm", noting)(monkeypatch)
    assert check_here("torch", case.name, "chunked_loss").status == "pass"
    assert rows == [4, 4, 3] * case.steps


def test_a_loss_that_torch_did_not_chunk_is_inconclusive(functional, monkeypatch):
    around(functional, "linear_cross_entropy", lambda loss, *x, options, **y: loss(*x, **y))(monkeypatch)
    result = check_here("torch", "loss/ignored-labels", "chunked_loss")
    assert result.status == "inconclusive"
    assert "forward ran no *linear_cross_entropy*chunked" in result.message


def test_a_torch_without_the_function_is_unsupported(torch, monkeypatch):
    monkeypatch.delattr(torch.nn.functional, "linear_cross_entropy", raising=False)
    result = check_here("torch", "loss/ignored-labels", "chunked_loss")
    assert (result.status, "has no linear_cross_entropy" in result.message) == ("unsupported", True)


def mean_of_means(loss, x, head, labels, **settings):
    size = settings["options"].batch_chunk_size
    means = [loss(a, head, b, **settings) for a, b in zip(x.split(size), labels.split(size), strict=True)]
    return sum(means) / len(means)


def whole_chunks_only(loss, x, head, labels, **settings):
    end = len(x) - len(x) % settings["options"].batch_chunk_size
    counted = (labels != settings["ignore_index"]).sum()
    return loss(x[:end], head, labels[:end], **settings, reduction="sum") / counted


@pytest.mark.parametrize(
    ("mistake", "case", "cause"),
    [
        (mean_of_means, "loss/class-weights", "mean-of-chunk-means"),
        (whole_chunks_only, "loss/ignored-labels", "short-chunk-dropped"),
    ],
)
def test_a_mistake_in_chunking_is_named(functional, mistake, case, cause, monkeypatch):
    patch = Patch(around(functional, "linear_cross_entropy", mistake), case, "forward", cause)
    patch.apply(monkeypatch)
    assert_caught(check_here("torch", case, "chunked_loss"), patch)
