"""What a graph may say, and what its batches hold."""

import msgspec
import numpy as np
import pytest

from conformance import spec
from conformance.cases import catalogue
from conformance.errors import InputError
from conformance.runner.case_files import load_cases
from conformance.spec import Add, Attend, Branches, Dropout, Embedding, Linear, Reshape, Shared, Slice
from conformance.spec.inputs import generate
from conformance.spec.needs import CHAINS, unmet

FC, DROP, TABLE = Linear("fc", 6, 6), Dropout("drop", 0.5), Embedding("table", 9, 6)
HEADS = (Reshape((-1, 2), axis=2),)


def case(*model, shape=(4, 5, 6), loss=None):
    data, optimizer = spec.Data(shape), spec.SGD(lr=0.1)
    return spec.Case(name="c", model=model, data=data, loss=loss or spec.MSE(), optimizer=optimizer)


def attending(**options):
    return Branches((HEADS,) * 3, Attend(**options))


def doubled(times):
    layer = spec.Tanh()
    for _ in range(times):
        layer = Branches(((layer,), (layer,)), Add())
    return layer


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: case(FC, FC), "two layers own fc.weight; rename one, or put it in a Shared"),
        (lambda: case(FC, Shared((Linear("fc", 6, 6, bias=False),))), "calls no layer like it"),
        (lambda: case(spec.Unused(FC), Shared((FC,))), "calls no layer like it"),
        (lambda: case(FC, DROP, Shared((DROP,))), "cannot be shared"),
        (lambda: case(FC, DROP, DROP), "two Dropouts are named drop"),
        (lambda: case(Branches(((FC,), (Linear("b", 6, 5),)), Add())), r"give \(4, 5, 6\), \(4, 5, 5\)"),
        (lambda: case(FC, Branches(((), (spec.Mean(1),)), spec.Concat())), "differ in that axis alone"),
        (lambda: case(FC, Branches((HEADS, HEADS), Attend())), "queries, keys and values"),
        (lambda: case(FC, Branches((HEADS, *[(Slice(0, 4), *HEADS)] * 2), Attend())), "divide the queries'"),
        (lambda: Branches(([FC], ()), Add()), "use a tuple"),
        (lambda: Branches((FC, ()), Add()), "Expected `tuple`, got `Linear`"),
        (lambda: Branches(((FC,), ()), Add), r"a class where an instance is due; add \(\)"),
        (lambda: spec.Resize((3,), "bilinear"), "choose from 'nearest', 'linear', 'cubic'"),
        (lambda: Branches(((FC,),), Add()), "length >= 2"),
        (lambda: case(FC, spec.Mean(0)), "holds the examples"),
        (lambda: case(FC, spec.Transpose(-3, 1)), "holds the examples"),
        (lambda: case(FC, Slice(2, 7)), "reaches past the end"),
        (lambda: case(FC, Slice(3, 3)), "leaves nothing"),
        (lambda: case(FC, Reshape((4, -1))), "cannot take an input of shape"),
        (lambda: case(FC, spec.Rotary()), "c: Rotary.*heads, an even size"),
        (lambda: case(Branches(((TABLE,), (Reshape((-1, 1)),)), Add()), shape=(4, 5)), "in every branch"),
        (lambda: case(spec.Learned("x", (3,))), "no layer reads the input"),
        (lambda: case(FC, spec.Sum(1), spec.Sum(1), loss=spec.CrossEntropy()), "needs an axis of classes"),
        (lambda: case(FC, attending(packed=True), Slice(0, 3, 1), attending(packed=True)), "several lengths"),
        (lambda: Attend(padded=True, window=2), "might see no key"),
        (lambda: spec.Experts("moe", 8, 8, experts=2, top_k=3), "3 of 2 experts"),
        (lambda: case(FC, doubled(40)), "over the limit|deeper than the limit"),
    ],
)
def test_a_graph_that_makes_no_sense_says_why(make, cause):
    with pytest.raises(InputError, match=cause):
        make()


def test_shared_layers_own_their_parameters_once():
    twice = case(FC, Shared((FC, spec.Tanh(), Shared((FC,)))))
    assert list(twice.trainable()) == ["fc.weight", "fc.bias"]


def test_a_graph_comes_back_from_json():
    mixtral = catalogue()["experts/mixtral-packed"]
    assert msgspec.json.decode(msgspec.json.encode(mixtral), type=spec.Case) == mixtral


def test_ids_fit_the_smallest_table():
    towers = Branches(((TABLE,), (Embedding("small", 3, 6),)), Add())
    (micro,) = generate(case(towers, shape=(40, 5))).batches[0].micro_batches
    assert set(micro.arrays["input"].ravel()) == {0, 1, 2}


def test_a_packed_row_has_several_documents_whose_last_labels_are_ignored():
    micro_batches = generate(catalogue()["packing/llama"]).batches[0].micro_batches
    documents, labels = (
        np.concatenate([m.arrays[x] for m in micro_batches]) for x in ("documents", "target")
    )
    ends = np.diff(documents) == 1
    assert ends.sum() >= len(documents)
    assert (labels[:, :-1][ends] == -100).all()
    assert [m.share for m in micro_batches] == [
        (m.arrays["target"] >= 0).sum() / (labels >= 0).sum() for m in micro_batches
    ]


def test_an_adapter_that_lists_no_features_is_given_no_graph():
    assert unmet(catalogue()["model/gpt-recipe"], CHAINS) == ()
    assert unmet(catalogue()["graph/add"], CHAINS) == ("add", "branches")
    assert "crossentropy.z_loss" in unmet(catalogue()["loss/z-loss"], CHAINS)


@pytest.mark.parametrize("ignored", [-100, 0])
def test_every_micro_batch_keeps_a_label(ignored):
    single = msgspec.structs.replace(
        case(FC, shape=(8, 6), loss=spec.CrossEntropy(ignore_index=ignored)),
        data=spec.Data((8, 6), micro_batches=(1,) * 8),
    )
    assert {micro.share for batch in generate(single).batches for micro in batch.micro_batches} == {1 / 8}


def test_an_error_in_a_file_of_cases_gives_its_line(tmp_path):
    (tmp_path / "ours.py").write_text("from conformance import spec\n\nspec.Dropout(0.1)\n")
    with pytest.raises(InputError, match=r"\(line 3: spec.Dropout\(0.1\)\)"):
        load_cases(tmp_path / "ours.py")
