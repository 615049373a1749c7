"""transformers' own decoders: as they are, with a mistake planted in their code, and what is none of them."""

import subprocess
import sys
from functools import partial

import pytest
from harness import check_here
from msgspec.structs import replace
from patching import Patch, around, assert_caught

from conformance import spec
from conformance.adapter import Unsupported
from conformance.adapters.transformers.modes import MODES
from conformance.adapters.transformers.recognition import recognised
from conformance.cases import catalogue
from conformance.cases.blocks import attention, bias_free, decoder, experts, lora, swiglu
from conformance.faults.fault import rewrite, setting
from conformance.runner.engine import Engine
from conformance.runner.workers.execute import Job
from conformance.runner.workers.serve import attempt
from conformance.spec.inputs import generate

LLAMA, MIXTRAL, LORA = (catalogue()[name] for name in ("llama/block", "experts/mixtral", "lora/llama"))
full = pytest.mark.full


@pytest.fixture
def transformers(torch):
    pytest.importorskip("peft")
    return pytest.importorskip("transformers")


def changed(case, *where, **values):
    return rewrite(case, setting(*where, **values))


def check_own(case, mode="sdpa"):
    engine, job = Engine("transformers"), Job(case, generate(case), mode)
    return engine.verdict(job, attempt(engine.adapter, "cpu", job), None)


def test_loading_the_adapter_loads_no_framework():
    check = (
        "import sys, conformance.adapters.transformers; assert not {'torch', 'transformers'} & {*sys.modules}"
    )
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


@pytest.mark.parametrize(
    ("case", "mode"),
    [
        ("llama/recipe", "sdpa"),
        ("llama/qk-norm", "eager_attention"),
        ("packing/window", "sdpa"),
        ("lora/llama-dropout", "checkpointed"),
        ("experts/mixtral", "sdpa"),
        ("experts/mixtral-packed", "grouped_experts"),
    ],
)
def test_its_decoders_pass(case, mode, transformers):
    result = check_here("transformers", case, mode)
    assert result.status == "pass", result.summary()


@full
def test_every_decoder_holds_in_every_mode(sound_run, transformers):
    results = [each for each in sound_run("transformers", "--all") if each.status != "unsupported"]
    assert {each.mode for each in results} == set(MODES)
    assert len(results) >= 54


def test_two_blocks_share_one_balancing_loss(transformers):
    result = check_here("transformers", "experts/mixtral-two-blocks")
    assert result.status == "convention", result.summary()
    assert [each.split(":")[0] for each in result.conventions] == ["balance-pooled-over-layers"]


def _llama_tiles_its_key_heads(monkeypatch):
    def tiled(states, repeats):
        return states.repeat(1, repeats, 1, 1)

    monkeypatch.setattr("transformers.models.llama.modeling_llama.repeat_kv", tiled)


def _mixtral_does_not_normalise(monkeypatch):
    from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter

    def route(original, *arguments):
        logits, _, chosen = original(*arguments)
        return logits, logits.softmax(-1).gather(-1, chosen), chosen

    around(MixtralTopKRouter, "forward", route)(monkeypatch)


@pytest.mark.parametrize(
    ("mode", "patch"),
    [
        ("eager_attention", Patch(_llama_tiles_its_key_heads, "llama/block", "forward", "key-heads-tiled")),
        ("sdpa", Patch(_mixtral_does_not_normalise, "experts/mixtral", "forward", "gates-not-normalized")),
    ],
    ids=["llama", "mixtral"],
)
def test_a_mistake_in_its_code_is_named(mode, patch, transformers, monkeypatch):
    patch.apply(monkeypatch)
    assert_caught(check_here("transformers", patch.case, mode), patch)


@full
def test_with_a_cache_packed_documents_see_one_another(transformers, monkeypatch):
    def by_default(original, self, use_cache, **arguments):
        return original(self, **arguments)

    around(transformers.LlamaForCausalLM, "forward", by_default)(monkeypatch)
    result = check_here("transformers", "packing/llama")
    assert (result.status, result.stage) == ("fail", "forward")


@full
@pytest.mark.parametrize("mode", list(MODES))
def test_a_mode_that_runs_as_another_is_inconclusive(mode, transformers, monkeypatch):
    others = (
        [name for name in MODES if "experts" in name] if "experts" in mode else ["sdpa", "eager_attention"]
    )
    own = MODES[mode]
    for other in {*others} - {mode}:
        monkeypatch.setitem(MODES, mode, MODES[other]._replace(signs=own.signs))
        assert check_here("transformers", "experts/mixtral", mode).status == "inconclusive", other


def _renamed(part):
    is_layer = isinstance(part, spec.Layer) and hasattr(part, "name")
    return replace(part, name=f"my.{part.name.upper()}") if is_layer else part


def _lora_everywhere(name):
    return tuple(lora(x.name, x.inputs, x.outputs) if isinstance(x, spec.Linear) else x for x in swiglu(name))


_WINDOWED_QWEN = partial(attention, join=spec.Attend(True, 4), qk_norm=True)
OWN = {
    "other names": rewrite(MIXTRAL, _renamed),
    "qwen3 with a window": replace(LLAMA, model=decoder(_WINDOWED_QWEN, blocks=2)),
    "qwen3_moe": changed(
        replace(LLAMA, model=decoder(_WINDOWED_QWEN, experts)), spec.Experts, normalized=False
    ),
    "mixtral with a window": changed(MIXTRAL, spec.Attend, window=3),
    "no balancing loss": changed(MIXTRAL, spec.Experts, balance=0.0, top_k=3),
    "another ignored label": replace(LLAMA, loss=spec.CrossEntropy(ignore_index=3)),
    "another eps": changed(LLAMA, spec.RMSNorm, eps=0.01),
    "lora on the mlp": replace(LLAMA, model=decoder(mlp=_lora_everywhere)),
    "bf16 weights": replace(LORA, precision="bf16", data=spec.Data((2, 40))),
    "resumed": replace(catalogue()["lora/llama-dropout"], resume=spec.Resume(1)),
}


@full
@pytest.mark.parametrize("name", OWN)
def test_a_case_of_ones_own_passes(name, transformers):
    result = check_own(OWN[name])
    assert result.status == "pass", result.summary()


@full
def test_experts_of_odd_sizes_need_another_implementation(transformers):
    case = changed(MIXTRAL, spec.Experts, hidden=7, experts=5)
    assert [check_own(case, mode).status for mode in ("sdpa", "eager_experts")] == ["unsupported", "pass"]


def _named(suffix):
    return lambda layer: layer.name.endswith(suffix)


def _ranks_differ(name, inputs, outputs):
    return rewrite(lora(name, inputs, outputs), setting(spec.Scale, factor=3.0 if "q_" in name else 2.0))


def _second_window_differs(name):
    return attention(name, spec.Attend(True, 3 if ".1." in name else 4), project=bias_free)


REFUSED = {
    "lacks: Embedding": catalogue()["sgd/mlp"],
    "lacks: Attend": catalogue()["model/gpt"],
    "soft_cap=1.5": catalogue()["llama/soft-caps"],
    "has nothing where the case has SoftCap": replace(LLAMA, model=(*LLAMA.model, spec.SoftCap(2.0))),
    "the case has nothing": replace(LLAMA, model=LLAMA.model[:-1]),
    "causal=False": changed(LLAMA, spec.Attend, causal=False),
    "padded=True": changed(LLAMA, spec.Attend, padded=True),
    "bias=True": changed(LLAMA, spec.Linear, _named("down_proj"), bias=True),
    "sparse=True": changed(LLAMA, spec.Embedding, sparse=True),
    "eps=0.001": changed(LLAMA, spec.RMSNorm, _named("attention_layernorm"), eps=1e-3),
    "window=3": replace(LLAMA, model=decoder(_second_window_differs, blocks=2)),
    "normalized=False": changed(MIXTRAL, spec.Experts, normalized=False),
    "one rank, scale": replace(LORA, model=decoder(partial(attention, project=_ranks_differ))),
    "2 branches into Add": changed(LORA, spec.Linear, _named("lora_B"), bias=True),
    "z_loss=0.01": replace(LLAMA, loss=spec.CrossEntropy(z_loss=0.01)),
    "label_smoothing=0.1": replace(LLAMA, loss=spec.CrossEntropy(0.1)),
    "not MSE": replace(LLAMA, loss=spec.MSE()),
    "in float32": replace(LLAMA, precision="float64"),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_no_config_is_told_of_is_refused(reason):
    with pytest.raises(Unsupported, match=reason):
        recognised(REFUSED[reason])
