"""Valid settings that no shared case has, on correct frameworks."""

import pytest

from conformance import spec as s
from conformance.runner.engine import Engine
from conformance.runner.plan import jobs

ODD_SCALER = s.LossScaler(scale=1000.1, growth_factor=1.1, backoff_factor=0.3, growth_interval=1)
SETTINGS = {
    "a loss scale that rounds": {"scaler": ODD_SCALER, "injections": (s.Injection(2, "fc.bias"),)},
    "the same, clipped": {"scaler": ODD_SCALER, "clip": s.ClipValue(0.01)},
    "a group without slots": {
        "optimizer": s.SGD(lr=0.1, momentum=0.9),
        "groups": (s.Group("*.bias", s.SGD(lr=0.1)),),
    },
}


def result_of(engine, mode, **settings):
    plain = {"model": (s.Linear("fc", 19, 5),), "loss": s.MSE(), "optimizer": s.SGD(lr=0.1)}
    case = s.Case(name="own", data=s.Data((7, 19)), seed=1, **plain | settings)
    return next(engine.results(jobs([(case, mode)])))


@pytest.mark.parametrize(
    ("backend", "modes"),
    [
        ("torch", ["eager", "foreach"]),
        ("jax", ["jit"]),
        pytest.param("megengine", ["eager"], marks=pytest.mark.megengine),
    ],
)
def test_they_give_no_false_alarm(backend, modes):
    pytest.importorskip(backend)
    with Engine(backend) as engine:
        for name, settings in SETTINGS.items():
            for result in (result_of(engine, mode, **settings) for mode in modes):
                assert result.status in ("pass", "convention"), (name, result.message, result.failures[:2])


def test_optax_refuses_adams_default_eps_in_float16():
    pytest.importorskip("jax")
    with Engine("jax") as engine:
        assert result_of(engine, "jit", optimizer=s.Adam(lr=0.01), precision="fp16").status == "unsupported"
