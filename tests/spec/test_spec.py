import msgspec
import numpy as np
import pytest

from conformance import spec
from conformance.cases import catalogue
from conformance.cases.nets import MLP
from conformance.errors import InputError
from conformance.spec.draws import Draws
from conformance.spec.inputs import digest, generate


def after_mlp(layer, **fields):
    return MLP.case("c", model=(*MLP.model, layer), **fields)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: spec.SGD(lr=-0.1), "lr=-0.1"),
        (lambda: spec.SGD(lr=float("nan")), "lr=nan"),
        (lambda: spec.SGD(lr=float("inf")), "lr=inf"),
        (lambda: spec.SGD(lr="0.1"), "lr='0.1'"),
        (lambda: spec.SGD(lr=0.1, nesterov=True), "nesterov needs momentum"),
        (lambda: spec.Adam(lr=0.1, beta2=1.0), "beta2=1.0"),
        (lambda: spec.AdamW(lr=0.1, weight_decay=-1), "weight_decay=-1"),
        (lambda: spec.Rprop(lr=0.1, eta_plus=0.9), "eta_plus=0.9"),
        (lambda: spec.Adafactor(lr=0.1, beta2_decay=0.8), "beta2_decay=0.8"),
        (lambda: spec.LossScaler(backoff_factor=2.0), "backoff_factor=2.0"),
        (lambda: spec.Conv("c", 3, 4, (3, 3), groups=2), "groups do not divide"),
        (lambda: spec.Conv("c", 3, 4, [3, 3]), "use a tuple"),
        (lambda: spec.Data((8, 3), micro_batches=(4, 3)), "do not add up"),
        (lambda: MLP.case("c", data=spec.Data((8, 3))), r"cannot take an input of shape \(8, 3\)"),
        (lambda: MLP.case("c", frozen=("fc3.*",)), "matches no parameter"),
        (lambda: MLP.case("c", frozen=("*",)), "no parameter trains"),
        (lambda: MLP.case("c", model=(spec.Linear("fc", 7, 7),) * 2), "two layers own fc.weight"),
        (lambda: MLP.case("c", optimizer=spec.Muon(lr=0.1)), "matrices only"),
        (lambda: MLP.case("c", injections=(spec.Injection(9, "fc1.bias"),)), "names no step"),
        (lambda: MLP.case("c", loss=spec.CrossEntropy(class_weights=(1.0,))), "1 class weights for 5"),
        (lambda: MLP.case("c", optimizer=spec.MSE()), "`MSE` is none of the specs that this takes"),
        (lambda: spec.Data(()), "length >= 1"),
        (lambda: spec.MaxPool((), 1), "length >= 1"),
        (lambda: spec.Conv("c", 3, 4, (2, 2, 2, 2)), "length <= 3"),
        (lambda: MLP.case("c", optimizer=spec.SparseAdam(lr=0.1)), "sparse embeddings only"),
        (lambda: after_mlp(spec.Embedding("e", 9, 4)), "has to be the first layer"),
        (
            lambda: after_mlp(spec.BatchNorm("bn", 5), data=spec.Data((3, 7), micro_batches=(2, 1))),
            "more than one value per feature",
        ),
        (
            lambda: after_mlp(spec.Unused(spec.Linear("u", 3, 3)), injections=(spec.Injection(2, "u.bias"),)),
            "u.bias is unused",
        ),
        (
            lambda: generate(after_mlp(spec.Linear("one", 5, 1), loss=spec.CrossEntropy(ignore_index=0))),
            "only ignored labels",
        ),
    ],
)
def test_invalid_specs_are_refused_with_the_cause(build, cause):
    with pytest.raises(InputError, match=cause):
        build()


def test_a_mask_has_the_length_that_attention_sees():
    model = (spec.Conv("c", 3, 4, (1,)), spec.Attention("a", 6, 2, padded=True))
    (micro,) = generate(MLP.case("c", model=model, data=spec.Data((2, 3, 6)))).batches[0].micro_batches
    assert micro.arrays["mask"].shape == (2, 4)


def test_every_case_survives_json():
    cases = list(catalogue().values())
    assert msgspec.json.decode(msgspec.json.encode(cases), type=list[spec.Case]) == cases


def test_inputs_are_the_same_bits_everywhere():
    case = catalogue()["model/gpt-recipe"]
    assert digest(case, generate(case)) == "65618bbb62223e22"


def test_draws_have_the_moments_they_claim():
    values = Draws("any").normal((100_000,))
    assert (values.mean(), values.var()) == pytest.approx((0, 1), abs=0.02)


def test_each_seed_step_and_rank_gets_other_data():
    case = catalogue()["adamw/mlp"]
    batches = (*generate(case).batches, *generate(msgspec.structs.replace(case, seed=1)).batches)
    shards = [batch.shard(case.loss, rank, 2) for batch in batches for rank in range(2)]
    assert len({shard.micro_batches[0].arrays["input"][0].tobytes() for shard in shards}) == 12


def test_shares_follow_the_labels_that_count():
    case = catalogue()["accumulate/ignored-labels-sgd"]
    batch = generate(case).batches[0]
    pieces = [micro for rank in range(2) for micro in batch.shard(case.loss, rank, 2).micro_batches]
    counts = np.array([np.count_nonzero(micro.arrays["target"] >= 0) for micro in pieces])
    assert len(set(counts)) > 1
    assert [micro.share for micro in pieces] == pytest.approx(counts / counts.sum())
