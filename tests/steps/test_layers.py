"""The scores of a comparison by layer, in running order."""

import json
from functools import cache, partial

import numpy as np
import pytest
from layer_scores import failing, first_wrong, names, scores

from conformance import compare, record

torch = pytest.importorskip("torch")
nn = torch.nn

RUNNING = ["stem", "lower", "norm", "act", "upper", "head"]
WEIGHTED = [name for name in RUNNING if name != "act"]
X, Y = (np.random.RandomState(size).standard_normal((16, size)).astype("f") for size in (9, 3))


class Scrambled(nn.Module):
    """Defined in another order than it runs."""

    def __init__(self, eps=1e-5, gelu="none", between=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.lower, self.upper = nn.Linear(11, 3), nn.Linear(13, 17), nn.Linear(17, 11)
        self.act, self.norm, self.stem = nn.GELU(gelu), nn.LayerNorm(17, eps), nn.Linear(9, 13)
        self.between = between

    def forward(self, x):
        return self.head(self.upper(self.between(self.act(self.norm(self.lower(self.stem(x)))))))


def trained(folder, model=None, *, float64=False, rates=(), **options):
    model = model or Scrambled()
    groups = [{"params": [x], "lr": dict(rates).get(name, 0.1)} for name, x in model.named_parameters()]
    optimizer = torch.optim.SGD(groups)

    def step():
        (loss := (model(torch.tensor(X)) - torch.tensor(Y)).square().mean()).backward()
        optimizer.step()
        return loss

    with record(folder, model, optimizer, **options) as run:
        if float64:
            run.float64(step)
        run.step(loss=step())
    return folder


@cache
def flax_step(eps, approximate):
    """Its layers have other names, which sort in yet another order."""
    linen, jax = pytest.importorskip("flax.linen"), pytest.importorskip("jax")

    class Gelu(linen.Module):
        def __call__(self, x):
            return linen.gelu(x, approximate=approximate)

    class Port(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.Dense(17, name="b")(linen.Dense(13, name="e")(x))
            x = Gelu(name="act")(linen.LayerNorm(eps, use_fast_variance=False, name="d")(x))
            return linen.Dense(3, name="a")(linen.Dense(11, name="c")(x))

    def loss_of(params):
        output, held = Port().apply({"params": params}, X, capture_intermediates=True)
        return ((output - Y) ** 2).mean(), held

    params = {}
    for ours, layer in zip("ebdca", map(Scrambled().get_submodule, WEIGHTED), strict=True):
        weight, bias = layer.weight.detach().numpy().T, layer.bias.detach().numpy()
        params[ours] = {"scale" if ours == "d" else "kernel": weight, "bias": bias}
    (loss, held), grads = jax.jit(jax.value_and_grad(loss_of, has_aux=True))(params)
    after = jax.tree.map(lambda x, grad: x - 0.1 * grad, params, grads)
    return params, {"loss": loss, "grads": grads, "params": after, "activations": held}


def in_flax(folder, eps=1e-5, *, approximate=False):
    params, step = flax_step(eps, approximate)
    with record(folder, params=params, settings={"optimizer": "sgd", "lr": 0.1}) as run:
        run.step(**step)
    return folder


hooked = partial(trained, activations=True)


@pytest.mark.parametrize("float64", [False, True])
def test_a_right_port_has_each_layer_once_under_the_references_name(ref, port, float64):
    result = compare(hooked(ref, float64=float64), in_flax(port))
    assert (result.status, result.in_running_order, failing(result)) == ("pass", True, [])
    assert names(result) == RUNNING
    assert {x: each.tensor[:2] for x, each in scores(result, "norm").items()} == {
        "forward": "ou",
        "gradient": "d.",
        "update": "d.",
    }
    assert all(each.score is not None for each in scores(result, "norm").values())


PORTS = {
    "eps": (lambda folder: hooked(folder, Scrambled(eps=1e-3)), "norm"),
    "gelu": (lambda folder: hooked(folder, Scrambled(gelu="tanh")), "act"),
    "eps in Flax": (lambda folder: in_flax(folder, 1e-3), "norm"),
    "gelu in Flax": (lambda folder: in_flax(folder, approximate=True), "act"),
}


@pytest.mark.parametrize("mistake", PORTS)
def test_a_wrong_layer_is_the_first_whose_output_fails(ref, port, mistake):
    make, layer = PORTS[mistake]
    result = compare(hooked(ref, float64=True), make(port))
    assert (result.status, result.stage) == ("fail", "forward")
    assert first_wrong(result) == result.layer.split()[0] == layer
    assert scores(result, layer)["forward"].score > 8 > scores(result, "lower")["forward"].score


def test_a_doubt_fails_no_layer(ref, port):
    result = compare(hooked(ref), hooked(port, Scrambled(eps=1e-3)))
    assert (result.status, first_wrong(result)) == ("inconclusive", "norm")
    assert scores(result, "norm")["forward"].state == "doubtful"


def test_a_doubt_of_the_gradient_alone_hides_no_output_that_is_off(ref, port):
    result = compare(hooked(ref), hooked(port, Scrambled(eps=1.5e-5)))
    assert (result.status, result.layer, failing(result, "forward")[0]) == ("inconclusive", None, "norm")


def test_a_flax_reference_takes_the_order_from_the_candidate(ref, port):
    result = compare(in_flax(ref), hooked(port, Scrambled(eps=0.1)))
    assert (names(result), result.in_running_order) == (["e", "b", "d", "act", "c", "a"], True)
    assert (first_wrong(result), result.layer) == ("d", "d; the last that agrees is b")


def test_two_flax_sides_have_no_running_order(ref, port):
    result = compare(in_flax(ref), in_flax(port, 1e-3))
    assert not result.in_running_order
    assert failing(result, "forward")[0] == result.layer.split(";")[0]


def test_without_activations_the_gradient_and_the_update_have_their_layer(ref, port):
    result = compare(trained(ref), trained(port, Scrambled(between=lambda x: (x + x.detach()) / 2)))
    assert (names(result), result.in_running_order) == (WEIGHTED, True)
    assert (result.stage, first_wrong(result), names(result, "forward")) == ("gradient", "norm", [])
    assert scores(result, "norm")["gradient"].score > 8
    result = compare(ref, trained(port, rates={"upper.bias": 0.11}))
    assert (result.stage, failing(result)) == ("update", ["upper"])


@pytest.mark.parametrize("activations", [False, True])
def test_a_recording_that_states_no_order_has_that_of_its_activations(ref, port, activations):
    for folder in (ref, port):
        path = trained(folder, activations=activations) / "record.json"
        manifest = json.loads(path.read_bytes())
        del manifest["steps"][0]["ran"]
        path.write_text(json.dumps(manifest), "utf-8")
    result = compare(ref, port)
    assert result.in_running_order == activations
    assert names(result) == (RUNNING if activations else ["head", "lower", "upper", "norm", "stem"])


def test_an_output_that_is_paired_wrongly_fails_no_layer_of_a_pass(ref, port):
    model = Scrambled(between=torch.nn.functional.gelu)
    model.act = nn.Identity()
    result = compare(hooked(ref, float64=True), hooked(port, model))
    assert (result.status, failing(result), names(result)) == ("pass", [], WEIGHTED)


class Tied(nn.Module):
    def __init__(self, between=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.last, self.first, self.inner = nn.Linear(9, 9, False), nn.Linear(9, 9, False), nn.Linear(9, 9)
        self.first.weight, self.between = self.last.weight, between

    def forward(self, x):
        return self.last(self.inner(self.between(self.first(x))))[:, :3]


def test_a_tied_weight_counts_where_it_is_first_used(ref, port):
    result = compare(trained(ref, Tied()), trained(port, Tied(torch.Tensor.detach)))
    assert (names(result), failing(result, "gradient")) == (["first", "inner"], ["first"])
