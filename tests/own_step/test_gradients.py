"""The gradient is the derivative of the loss, and the arithmetic is right in its own dtypes."""

import random

import pytest
from own_steps import Applying, F, classified, examples, mlp, nn, torch, training
from torch.utils.checkpoint import checkpoint
from verdicts import assert_right, assert_wrong, declared_as_noted, each_of

import conformance


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(context, x, error, only_in):
        context.save_for_backward(x)
        context.error = error if only_in in (None, x.dtype) else 0
        return F.softplus(x)

    @staticmethod
    def backward(context, grad):
        (x,) = context.saved_tensors
        return grad * (x.sigmoid() + context.error * x.tanh()), None, None


def through(function, **arguments):
    return training(model=lambda: mlp(nn.Tanh(), nn.Linear(8, 8), Applying(function)), **arguments)


def softplus(error, only_in=None, **arguments):
    return through(lambda x: Softplus.apply(x, error, only_in), **arguments)


def in_bf16(run, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return classified(run, batch)


def hooked(x):
    x.register_hook(lambda grad: grad * 0.9)
    return x.tanh()


def checkpointed(*layers, needs_grad=True, **options):
    def loss(run, batch):
        inputs = batch[0].requires_grad_(needs_grad)
        return F.cross_entropy(run["model"][-1](checkpoint(run["model"][:-1], inputs, **options)), batch[1])

    return training(model=lambda: mlp(*(make() for make in layers)), loss=loss)


def penalised(create_graph):
    def loss(run, batch):
        inputs = batch[0].requires_grad_()
        plain = classified(run, batch)
        (slope,) = torch.autograd.grad(plain, inputs, retain_graph=True, create_graph=create_graph)
        return plain + 10 * slope.square().sum()

    return training(loss=loss)


def decayed(measure):
    def loss(run, batch):
        return classified(run, batch) + 0.01 * measure(run["model"][0].weight)

    return training(loss=loss)


def reporting(report, trained):
    arguments = training()

    def step(run, batch):
        run["optimizer"].zero_grad()
        main, extra = classified(run, batch), run["model"](batch[0]).logsumexp(1).square().mean()
        trained(main, extra).backward()
        run["optimizer"].step()
        return report(main, extra)

    return arguments | {"step": step}


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(8, 2), nn.Parameter(torch.zeros(2, 8))

    def forward(self, x):
        return x + 1e-3 * self.down(x.detach()) @ self.up


def warming_up(change):
    def loss(run, batch):
        run["weight"] += 0.5
        return classified(run, batch) + run["weight"] * change(run["model"](batch[0]).square().mean())

    return training(loss=loss, parts={"weight": lambda _: -0.5})


def connectionist(run, batch):
    lengths = batch[1].count_nonzero(1)
    chances = run["model"](batch[0]).log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(chances, batch[1], 2 * lengths + 3, lengths)


def dropout():
    return nn.Dropout(0.3)


def norm():
    return nn.BatchNorm1d(8)


LABELS = torch.tensor([[1, 2, 3], [2, 1, 0], [3, 0, 0]])
UNSEEDED = random.SystemRandom()
WRONG = {
    "custom backward": (softplus(0.1), r"backward of Softplus in 3 \(test_gradients.py"),
    "custom backward, 0.1% off": (softplus(1e-3), "backward of Softplus"),
    "custom backward, 0.001% off": (softplus(1e-5), "backward of Softplus"),
    "custom backward, in bf16 alone": (softplus(0.5, torch.bfloat16, loss=in_bf16), r"Softplus\(bfloat16"),
    "detached mean": (through(lambda x: x - x.mean(1, keepdim=True).detach()), "detach in 3"),
    "scale through .item()": (through(lambda x: x / x.norm().item()), "item in 3"),
    "through .data": (through(lambda x: x * x.data.sigmoid()), "data in 3"),
    "through NumPy": (through(lambda x: x + torch.from_numpy(x.detach().numpy() ** 2)), "detach in 3"),
    "detach behind a weight of zero": (training(model=lambda: mlp(Adapted())), "detach in 1"),
    "hook": (through(hooked), "hook that is added by register_hook in 3"),
    "penalty as a new tensor": (decayed(lambda x: torch.tensor(x.square().sum().item())), "item"),
    "gradient penalty without a graph": (penalised(False), "autograd.grad .* no create_graph"),
    "detached term that warms up from zero": (warming_up(torch.Tensor.detach), "detach"),
    "term reported and not trained": (reporting(torch.add, lambda main, _: main), "reported and not trained"),
    "NaN behind a where": (through(lambda x: torch.where(x > 0, x.sqrt(), x)), "SqrtBackward"),
    "NaN loss": (through(lambda x: x.log()), "loss is not finite"),
    "unseeded generator": (through(lambda x: x * UNSEEDED.random()), "does not repeat"),
    "checkpoint that redraws": (
        checkpointed(dropout, nn.GELU, use_reentrant=True, preserve_rng_state=False),
        "redraws dropout",
    ),
    "checkpoint that is cut off": (checkpointed(nn.GELU, needs_grad=False, use_reentrant=True), "reentrant"),
    "checkpoint around BatchNorm": (
        checkpointed(norm, use_reentrant=False),
        "updates .*running_mean.* twice",
    ),
}
RIGHT = {
    "custom backward": softplus(0),
    "custom backward in bf16": softplus(0, loss=in_bf16),
    "detached maximum of a softmax": through(lambda x: (x - x.amax(1, keepdim=True).detach()).softmax(1)),
    "kinks": through(lambda x: x.relu().clamp(max=0.3) + x.abs()),
    "dropout and BatchNorm": training(model=lambda: mlp(norm(), nn.ReLU(), dropout())),
    "BatchNorm with a momentum near 1": training(
        model=lambda: mlp(Applying(lambda x: x / 100), nn.BatchNorm1d(8, momentum=0.997))
    ),
    "gradients whose squares underflow": training(
        "zero backward clip step", model=lambda: mlp(Applying(lambda x: x * 1e-25)), deliberate=["parameters"]
    ),
    "Python's generator": through(lambda x: x * random.random()),
    "Gaussian noise": through(lambda x: x + torch.randn_like(x)),
    "complex numbers": through(lambda x: torch.fft.fft(x).abs()),
    "penalty": decayed(lambda x: x.square().sum()),
    "gradient penalty": penalised(True),
    "term that warms up from zero": warming_up(lambda term: term),
    "spectral norm": training(model=lambda: mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)))),
    "distances of rows to themselves": training(
        loss=lambda run, batch: torch.cdist(*[run["model"](batch[0])] * 2).mean(), batch=lambda: examples(32)
    ),
    "sparse product": through(lambda x: torch.sparse.mm(torch.eye(8).to_sparse(), x)),
    "CTC on unequal lengths": training(loss=connectionist, batch=lambda: (torch.randn(3, 9, 6), LABELS)),
    "part of the loss reported": reporting(lambda main, _: main.item(), torch.add),
    "nothing reported": reporting(lambda *_: None, torch.add),
    "checkpoint": checkpointed(dropout, nn.GELU, needs_grad=False, use_reentrant=False),
    "custom backward in a checkpoint": checkpointed(
        lambda: Applying(lambda x: Softplus.apply(x, 0, None)), use_reentrant=False
    ),
    "reentrant checkpoint": checkpointed(dropout, nn.GELU, use_reentrant=True),
    "float64": training(model=lambda: mlp().double(), loss=lambda x, y: classified(x, (y[0].double(), y[1]))),
    "bf16 weights": training(model=lambda: mlp().bfloat16(), loss=in_bf16),
}


@each_of(WRONG)
def test_wrong(row):
    assert_wrong(*row)


@each_of(RIGHT)
def test_right(row):
    assert_right(row)


def straight_through(x):
    return x + (x.mul(4).round() / 4 - x).detach()


@pytest.mark.parametrize("surrogate", [straight_through, hooked, lambda x: Softplus.apply(x, 0.5, None)])
def test_a_surrogate_passes_once_it_is_declared_as_the_failure_says(surrogate):
    names = declared_as_noted(assert_wrong(through(surrogate), "not the derivative"))
    assert_right(through(surrogate, deliberate=names))
    assert_right(through(surrogate, deliberate=["3"]))


def test_a_declared_surrogate_hides_no_other_fault():
    def model():
        return mlp(Applying(straight_through), nn.Linear(8, 8), Applying(lambda x: x * x.detach()))

    assert_wrong(training(model=model, deliberate=["1"]), "detach in 3")


@pytest.fixture
def compiler():
    yield torch.compile
    torch.compiler.reset()


def test_a_compiler_that_changes_the_numbers(compiler):
    from torch._dynamo.backends.common import aot_autograd

    def mistaken(graph, _):
        for node in graph.graph.nodes:
            if node.target is torch.ops.aten.gelu_backward.default:
                node.kwargs = {"approximate": "tanh"}
        graph.recompile()
        return graph

    backend = aot_autograd(fw_compiler=mistaken)
    assert_wrong(training(model=lambda: compiler(mlp(), backend=backend)), "torch.compile gives another grad")


def test_a_backend_that_leaves_no_mark_on_the_graph(compiler):
    def model():
        return compiler(
            mlp(Applying(lambda x: x * (2 if torch.compiler.is_compiling() else 1))), backend="eager"
        )

    assert_wrong(training(model=model), "torch.compile gives another loss")


@pytest.mark.slow
def test_inductor_with_dropout(compiler):
    result = assert_right(training(model=lambda: compiler(mlp(dropout(), nn.GELU()))))
    assert "compile" in {row.group for row in result.rows}


def test_a_whole_step_that_is_compiled(compiler):
    arguments = training()
    assert_right(arguments | {"step": compiler(arguments["step"], backend="aot_eager")})


def test_a_kernel_of_the_library_that_is_wrong_in_one_dtype():
    def silu(x):
        return x * (x * (3 if x.dtype == torch.bfloat16 else 1)).sigmoid()

    with torch.library._scoped_library("aten", "IMPL") as library:
        with pytest.warns(UserWarning, match="Overriding|previous"):
            library.impl("silu", silu, "CPU")
        result = conformance.verify_step(**through(lambda x: F.silu(x), loss=in_bf16))
    assert result.diagnosis[0].startswith("silu(bfloat16[8, 8]) is wrong"), result.summary()
