"""Graphs that the catalogue does not have, on the backends that translate them beside PyTorch and JAX."""

from importlib.util import find_spec

import pytest

from conformance import spec as s
from conformance.adapter import CHAINS
from conformance.adapters.graphs import GRAPHS
from conformance.cases import catalogue
from conformance.runner.backends import load_adapter
from conformance.runner.engine import Engine
from conformance.runner.plan import jobs
from conformance.spec.base import possible_features
from conformance.spec.needs import unmet

SERIES = (3, 5, 8)


def case(name, shape, *model, **fields):
    fields = {"loss": s.MSE(), "optimizer": s.SGD(lr=0.1), "steps": 2} | fields
    return s.Case(name=name, model=model, data=s.Data(shape), seed=1, **fields)


def attending(name, join, **fields):
    """Without the rotary embeddings that the catalogue's have, and that Keras lacks."""
    heads = zip("qkv", (4, 2, 2), strict=True)
    qkv = tuple((s.Linear(x, 8, 6 * n, bias=False), s.Reshape((n, 6), axis=2)) for x, n in heads)
    return case(name, SERIES, s.Branches(qkv, join), **fields)


TWIN = (s.Linear("fc", 8, 8), s.BatchNorm("bn", 5, frozen=True), s.Attention("attn", 8, 2, causal=True))
TABLE = s.Embedding("table", 11, 6)
PLAIN = [
    case("shared first, and resumed", SERIES, s.Shared(TWIN[:1]), s.Tanh(), TWIN[0], resume=s.Resume(),
         optimizer=s.SGD(lr=0.1, momentum=0.9)),
    case("shared attention", SERIES, TWIN[2], s.Tanh(), s.Shared(TWIN[2:])),
    case("shared frozen norm", SERIES, TWIN[1], s.Tanh(), s.Shared(TWIN[1:2]), frozen=("bn.bias",)),
    case("one table for two towers", (7, 4),
         s.Branches(((s.Slice(0, 2), TABLE), (s.Slice(2, 4), s.Shared((TABLE,)))), s.Multiply()), s.Sum(1)),
    case("axes from the end", (3, 4, 5, 8), TWIN[0], s.Transpose(-1, -3), s.Slice(1, 4, axis=-2),
         s.Reshape((2, -1), axis=-2), s.Branches(((), (s.Scale(-0.3),), (s.SoftCap(0.7),)), s.Concat(-2)),
         s.Mean(-3), s.Sum(-1)),
    case("a learnt scale", SERIES, s.Branches(((TWIN[0],), (s.Learned("gain", (1, 8)),), ()), s.Multiply())),
    case("a dropout with a layer's name", (20, 8), TWIN[0], s.ReLU(), s.Dropout("fc", 0.4)),
]  # fmt: skip
ATTENDING = [
    attending("grouped", s.Attend(causal=True)),
    attending("padded", s.Attend(causal=True, padded=True)),
    attending("two-sided window", s.Attend(window=2)),
    attending("packed window", s.Attend(causal=True, window=3, packed=True)),
]
IN_FLOAT64 = [attending("float64", s.Attend(), precision="float64")]


@pytest.mark.full
@pytest.mark.parametrize(
    ("backend", "cases"),
    [
        ("mlx", PLAIN + ATTENDING + IN_FLOAT64),
        ("keras_torch", PLAIN + ATTENDING + IN_FLOAT64),
        ("keras_jax", PLAIN + ATTENDING + IN_FLOAT64),
        pytest.param("megengine", PLAIN, marks=pytest.mark.megengine),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_graphs_outside_the_catalogue(backend, cases):
    if not all(map(find_spec, backend.split("_"))):
        pytest.skip(f"needs {backend}")
    with Engine(backend) as engine:
        results = list(engine.results(jobs((each, engine.adapter.modes[0].name) for each in cases)))
    for result in results:
        allowed = ("pass", "convention", *["known"] * (result.case == "float64"))
        assert result.status in allowed, result.summary()
    assert len(results) == len(cases)


def test_graphs_names_features_that_chains_lacks():
    assert set(GRAPHS) <= possible_features() - set(CHAINS)


def test_torchrec_is_asked_about_every_case_with_bags():
    bags = [each for each in catalogue().values() if each.name.startswith("bags/")]
    assert bags
    assert [each.name for each in bags if unmet(each, load_adapter("torchrec").supports)] == []
