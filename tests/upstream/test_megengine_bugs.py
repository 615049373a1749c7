"""MegEngine's bugs, each in a few lines that use nothing of this package and print one value.

Each test asserts the right value, so it starts to fail as XPASS once the bug is mended.
Each runs in a process of its own, since several corrupt the heap.
"""

import json
import subprocess
import sys
from textwrap import dedent

import pytest

pytestmark = pytest.mark.megengine

IMPORTS = """
import numpy as np, megengine as mge, megengine.functional as F, megengine.module as M
from megengine import Parameter, Tensor, amp, jit, optimizer
from megengine.autodiff import GradManager
mge.set_default_device("cpu0")
"""


class Bug(Exception):
    """The wrong value, or the very failure that the bug is known for. A mistyped script is neither."""


def bug(name, *, intermittent=False):
    """On another machine, one that is intermittent may stay away."""
    return pytest.mark.xfail(reason=name, raises=Bug, strict=not intermittent)


def undeclared(*, intermittent=False):
    return bug(name="no declaration describes it", intermittent=intermittent)


def assert_prints(right, script, *, or_fails_with=None):
    pytest.importorskip("megengine")
    command = [sys.executable, "-X", "faulthandler", "-c", IMPORTS + dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    if done.returncode and or_fails_with and or_fails_with in done.stderr:
        raise Bug(or_fails_with)
    assert done.returncode == 0, done.stderr[-2000:]
    printed = json.loads(done.stdout.splitlines()[-1])
    if printed != pytest.approx(right, abs=1e-3):
        raise Bug(f"{printed}, should be {right}")


@bug("lstm-backward")
def test_lstm_gradient_equals_finite_differences():
    script = """
        lstm, x = M.LSTM(3, 7, batch_first=True), Tensor(np.linspace(-1, 1, 60).reshape(4, 5, 3))
        lstm._flatten_weights[...] = np.sin(np.arange(28 * 12)).reshape(28, 12) / 3
        with GradManager().attach(x) as manager:
            manager.backward(lstm(x)[0].sum())
        slope = (lstm(x + 0.01)[0].sum() - lstm(x - 0.01)[0].sum()) / 0.02
        print(round((x.grad.sum() / slope).item(), 1))
    """
    assert_prints(1.0, script, or_fails_with="Fatal Python error")


@bug("lamb-constructor")
def test_lamb_takes_a_step():
    script = """
        weight = Parameter([1.0])
        lamb = optimizer.LAMB([weight], lr=0.1)
        weight.grad = Tensor([1.0])
        lamb.step()
        print(weight.item())
    """
    assert_prints(0.9, script, or_fails_with="unexpected keyword argument 'dtype'")


@pytest.mark.parametrize(
    ("symbolic", "failure"),
    [
        pytest.param(False, None, marks=bug("traced-scaler")),
        pytest.param(True, "Segmentation fault", marks=bug("symbolic-scaler")),
    ],
)
def test_scaler_unscales_under_trace(symbolic, failure):
    script = f"""
        weight, scaler = Parameter([1.0]), amp.GradScaler(init_scale=16)
        manager = GradManager().attach(weight)

        @jit.trace(symbolic={symbolic})
        def backward(x):
            with manager:
                scaler.backward(manager, F.nn.square_loss(weight, x))

        for _ in range(2):
            weight.grad = None
            backward(Tensor([-0.5]))
        print(weight.grad.item())
    """
    assert_prints(3.0, script, or_fails_with=failure)


@pytest.mark.full
@pytest.mark.parametrize("symbolic", [False, True])
def test_the_remedy_of_unscaling_outside_the_trace(symbolic):
    script = f"""
        weight, scaler = Parameter([1.0]), amp.GradScaler(init_scale=16)
        manager = GradManager().attach(weight)

        @jit.trace(symbolic={symbolic})
        def backward(x):
            with manager:
                scaler.backward(manager, F.nn.square_loss(weight, x), unscale_grad=False)

        for _ in range(3):
            weight.grad = None
            backward(Tensor([-0.5]))
            scaler.unscale([weight])
        print(weight.grad.item())
    """
    assert_prints(3.0, script)


@bug("fp16-pool")
@pytest.mark.parametrize(
    ("pool", "right"),
    [
        ("avg_pool2d(image, 2, mode='average')", 2.5),
        pytest.param("max_pool2d(image, 2)", 5, marks=pytest.mark.full),
        pytest.param("adaptive_avg_pool2d(image, 2)", 2.5, marks=pytest.mark.full),
    ],
)
def test_pooling_in_fp16(pool, right):
    script = f"""
        image = Tensor(np.arange(16).reshape(1, 1, 4, 4), dtype="float16")
        print(np.nan_to_num(F.{pool}.numpy().flat[0]))
    """
    assert_prints(right, script, or_fails_with="Fatal Python error")


@pytest.mark.full
@bug("grouped-conv1d")
def test_conv1d_takes_groups():
    script = "print(M.Conv1d(4, 4, 3, groups=2)(F.ones((1, 4, 3))).size)"
    assert_prints(4, script, or_fails_with="the weight dimension of conv1d should be 3")


@pytest.mark.full
@bug("adaptive-pool-enlarging")
def test_adaptive_pooling_enlarges():
    script = "print(F.adaptive_avg_pool2d(F.ones((1, 1, 2, 2)), 3).sum().item())"
    assert_prints(9, script, or_fails_with="Floating point exception")


@pytest.mark.full
@bug("scaler-unused")
def test_scaler_passes_over_a_parameter_without_a_gradient():
    script = """
        used, unused = Parameter([1.0]), Parameter([1.0])
        with GradManager().attach([used, unused]) as manager:
            amp.GradScaler().backward(manager, (3 * used).sum())
        print(used.grad.item())
    """
    assert_prints(3, script, or_fails_with="py_apply expects tensor as inputs")


@pytest.mark.full
@bug("autocast-frozen-batchnorm")
def test_autocast_trains_through_batchnorm_in_evaluation_mode():
    script = """
        net, x = M.Sequential(M.Conv2d(3, 3, 1), M.BatchNorm2d(3)), F.ones((2, 3, 4, 4))
        net.eval()
        with GradManager().attach(x) as manager, amp.autocast():
            manager.backward((net(x) ** 2).mean())
        print(x.grad.numpy().size)
    """
    assert_prints(96, script, or_fails_with="Float32}, filter=")


@pytest.mark.full
@bug("autocast-uncast-input")
@pytest.mark.parametrize(
    ("call", "failure"),
    [("LSTM(4, 4)(x)", "get different dtypes"), ("MultiHeadAttention(4, 1)(x, x, x)", "access dtype Float")],
)
def test_autocast_feeds_a_layer_from_a_linear_one(call, failure):
    script = f"""
        with amp.autocast():
            x = M.Linear(4, 4)(F.ones((2, 3, 4)))
            print(M.{call}[0].numpy().size)
    """
    assert_prints(24, script, or_fails_with=failure)


@pytest.mark.full
@bug("nhwc-lost")
def test_a_channels_last_convolution_takes_a_padded_image():
    script = """
        net = M.Sequential(M.Pad(((0, 0), (0, 0), (0, 1), (0, 1))), M.Conv2d(3, 5, 2))
        amp.convert_module_format(net)
        print(net(Tensor(np.ones((1, 3, 4, 4), "float32"), format="nhwc")).numpy().size)
    """
    assert_prints(80, script, or_fails_with="conv channel mismatch")


@pytest.mark.full
@bug("nhwc-batchnorm")
def test_a_converted_batchnorm1d_keeps_its_features_apart():
    script = """
        norm = amp.convert_module_format(M.BatchNorm1d(2))
        print(norm(Tensor([[0.0, 10.0], [2.0, 12.0]])).numpy()[0].tolist())
    """
    assert_prints([-1, -1], script, or_fails_with="inconsistent channel size")


@bug("nhwc-step-count")
def test_adam_takes_channels_last_weights():
    script = """
        conv = amp.convert_module_format(M.Conv2d(3, 5, 2))
        print(len(optimizer.Adam(conv.parameters(), lr=0.1).param_groups))
    """
    assert_prints(1, script, or_fails_with="Unsupport format conversion")


@bug("nhwc-load")
def test_loading_keeps_weights_channels_last():
    script = """
        conv = amp.convert_module_format(M.Conv2d(3, 5, 2))
        conv.load_state_dict(conv.state_dict())
        print(f'"{conv.weight.format}"')
    """
    assert_prints("nhwc", script)


@bug("nhwc-callback")
def test_callback_keeps_a_gradient_channels_last():
    script = """
        conv = amp.convert_module_format(M.Conv2d(3, 5, 2))
        with GradManager().attach(conv.weight, lambda param, grad: grad / 2) as manager:
            manager.backward(conv(Tensor(np.ones((1, 3, 4, 4), "float32"), format="nhwc")).sum())
        print(list(conv.weight.grad.shape))
    """
    assert_prints([5, 3, 2, 2], script)


@pytest.mark.full
@pytest.mark.parametrize(
    "async_level",
    [pytest.param(2, marks=bug("channel-sums-race", intermittent=True)), 0],
    ids=["default", "remedied"],
)
def test_two_biases_that_are_added_to_one_image_keep_their_gradient(async_level):
    script = f"""
        mge.config.async_level = {async_level}
        biases = [Parameter(np.ones((1, 6, 1, 1), "float32")) for _ in range(2)]
        manager, images, seen = GradManager().attach(biases), np.random.randn(5, 6, 7, 6), set()
        for _ in range(1000):
            biases[0].grad = biases[1].grad = None
            with manager:
                manager.backward(((Tensor(images) + biases[0] + biases[1]) ** 2).mean())
            seen |= {{bias.grad.numpy().tobytes() for bias in biases}}
        print(len(seen))
    """
    assert_prints(1, script)


@pytest.mark.full
@pytest.mark.parametrize("parameter", ["weight", "bias"])
@bug("channel-sums-race", intermittent=True)
def test_batchnorm_in_evaluation_mode_gives_one_gradient(parameter):
    script = f"""
        model, seen = M.Sequential(M.Conv2d(4, 6, 1), M.BatchNorm2d(6)), set()
        model.eval()
        manager, images = GradManager().attach(model.parameters()), np.random.randn(5, 4, 7, 6)
        for _ in range(3000):
            for each in model.parameters():
                each.grad = None
            with manager:
                manager.backward((model(Tensor(images)) ** 2).mean())
            seen.add(model[1].{parameter}.grad.numpy().tobytes())
        print(len(seen))
    """
    assert_prints(1, script)


@bug("channel-sums-race", intermittent=True)
def test_two_convolutions_that_are_added_give_their_biases_one_gradient():
    script = """
        wide, narrow, head = M.Conv2d(4, 5, 3, 2, 1), M.Conv2d(4, 5, 1, 2), M.Linear(60, 5)
        parameters = [*wide.parameters(), *narrow.parameters(), *head.parameters()]
        manager, images, unequal = GradManager().attach(parameters), np.random.randn(5, 4, 7, 6), 0
        for _ in range(1000):
            x = Tensor(images)
            for parameter in parameters:
                parameter.grad = None
            with manager.attach([x]):
                logits = head(F.flatten(wide(x) + narrow(x), 1))
                manager.backward(F.nn.cross_entropy(logits, Tensor([0, 1, 2, 3, 4])))
            unequal += not np.allclose(wide.bias.grad.numpy(), narrow.bias.grad.numpy(), atol=1e-4)
        print(unequal)
    """
    assert_prints(0, script)


@bug("retraced-attention", intermittent=True)
def test_attention_can_be_traced_again():
    script = """
        packed = Tensor(np.random.randn(1, 4 * 12 * 13) / 3)
        manager, biases = GradManager().attach(packed), dict(qbias=True, kbias=True, vbias=True, obias=True)

        def backward(x):
            with manager.attach(x):
                y = F.nn.multi_head_attention(x, x, x, 12, 3, 0.0, 0.0, packed, **biases)[0]
                manager.backward((y**2).mean())
            return y

        for _ in range(100):
            traced = jit.trace(backward, symbolic=True)
            for x in np.random.randn(2, 4, 5, 12):
                packed.grad = None
                y = traced(Tensor(x)).numpy()
        print(y.size)
    """
    assert_prints(4 * 5 * 12, script, or_fails_with="Float32 vs invalid")


@bug("recomputed-attention", intermittent=True)
def test_attention_gives_the_eager_gradient_under_recomputation():
    script = """
        import os
        os.environ["MEGENGINE_INPUT_NODE_USE_STATIC_SHAPE"] = "1"
        parts = [Tensor(np.random.randn(*shape) / 3) for shape in [(12, 12)] * 4 + [(12,)] * 4]
        manager, biases = GradManager().attach(parts), dict(qbias=True, kbias=True, vbias=True, obias=True)

        def backward(x):
            with manager.attach(x):
                packed = F.concat([(p.T if p.ndim == 2 else p).reshape(1, -1) for p in parts], axis=1)
                y = F.nn.multi_head_attention(x, x, x, 12, 3, 0.0, 0.0, packed, **biases)[0]
                manager.backward((y**2).mean())
            return y

        def gradient(function, x):
            for part in parts:
                part.grad = None
            function(Tensor(x))
            return np.concatenate([part.grad.numpy().ravel() for part in parts])

        traced = jit.trace(backward, symbolic=True, dtr_config=jit.DTRConfig(1, evictee_minimum_size=0))
        batches = np.random.randn(6, 4, 5, 12)
        print(max(abs(gradient(traced, x) - gradient(backward, x)).max() for x in batches))
    """
    assert_prints(0, script)


@bug("traced-dropout-repeats")
def test_traced_dropouts_draw_masks_of_their_own():
    script = """
        both = jit.trace(lambda x, y: (F.dropout(x, 0.5), F.dropout(y, 0.5)))
        print(len({mask.numpy().tobytes() for _ in range(3) for mask in both(F.ones(64), F.ones(64))}))
    """
    assert_prints(6, script)


@bug("plain-sgd-load")
def test_sgd_without_momentum_loads_its_own_state():
    script = """
        sgd = optimizer.SGD([Parameter([1.0])], lr=0.1)
        sgd.load_state_dict(sgd.state_dict())
        print(sgd.param_groups[0]["lr"])
    """
    assert_prints(0.1, script, or_fails_with="KeyError: 0")


@pytest.mark.full
@undeclared(intermittent=True)
def test_assigning_through_a_mask_leaves_the_other_elements_alone():
    script = """
        mask, spoiled = np.triu(np.ones((5, 5), bool), 1), 0
        for _ in range(1000):
            x = Tensor(np.zeros((5, 5), "float32"))
            x[Tensor(mask)] = 7
            spoiled += int((x.numpy() != 7 * mask).any())
        print(spoiled)
    """
    assert_prints(0, script)
