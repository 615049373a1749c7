"""A two-layer net and its optimizer in plain NumPy, recorded through nested mappings."""

import numpy as np

import conformance

ADAM = {"optimizer": "adam", "lr": 0.01}


def start(dtype=np.float32):
    random = np.random.RandomState(0)
    shapes = {"first": (17, 19), "second": (19, 3)}
    return {
        name: {"w": random.standard_normal(shape).astype(np.float32).astype(dtype) / 4}
        for name, shape in shapes.items()
    }


def gradients(params, x, y):
    hidden = np.tanh(x @ params["first"]["w"])
    error = hidden @ params["second"]["w"] - y
    back = 2 * error / error.size
    first = x.T @ (back @ params["second"]["w"].T * (1 - hidden**2))
    return (error**2).mean(), {"first": {"w": first}, "second": {"w": hidden.T @ back}}


def train(
    folder,
    *,
    params=None,
    dtype=np.float32,
    steps=2,
    lr=0.01,
    inner_eps=0.0,
    seed=1,
    spoil=None,
    record=None,
    **options,
):
    """`spoil` may change what is reported of each step."""
    params, random = params or start(dtype), np.random.RandomState(seed)
    moments = dict.fromkeys(params, (0, 0))
    recording = (
        record(params=params, **options) if record else conformance.record(folder, params=params, **options)
    )
    with recording as run:
        for t in range(1, steps + 1):
            batch = [random.standard_normal((8, n)).astype(np.float32).astype(dtype) for n in (17, 3)]
            loss, grads = gradients(params, *batch)
            new = {}
            for name, (m, v) in moments.items():
                g = grads[name]["w"]
                m, v = moments[name] = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
                new[name] = {
                    "w": params[name]["w"]
                    - lr * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t) + inner_eps) + 1e-8)
                }
            params, step = new, {"loss": loss, "grads": grads, "params": new, "batch": batch}
            if spoil:
                spoil(step)
            run.step(**step)
    return folder
