"""The generator of an accelerator that starts only when it is used, as CUDA does."""

import pytest
from own_steps import classified, torch, training
from verdicts import assert_right

from conformance.frameworks import random_state


class Lazy:
    """A device's module. A seed waits for the start, and any use of the generator is a start."""

    def __init__(self):
        self.generator, self.is_used = torch.Generator(), False

    def is_available(self):
        return True

    def is_initialized(self):
        return self.is_used

    def device_count(self):
        return 1

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def started(self):
        self.is_used = True
        return self.generator

    def get_rng_state(self, _):
        return self.started().get_state()

    def set_rng_state(self, state, _):
        self.started().set_state(state)


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr("conformance.frameworks.torch.devices.accelerators", lambda: {"cpu": module})
    module = Lazy()
    return module


@pytest.mark.parametrize("is_started", [False, True])
def test_each_rerun_draws_the_same_and_the_caller_draws_on(device, is_started):
    def loss(run, batch):  # a trainer, too, may first use the device in a step
        return classified(run, [batch[0] * torch.rand((), generator=device.started()), batch[1]])

    arguments = training(loss=loss, deliberate=["derivative", "update", "kernels", "rows"])
    device.manual_seed_all(torch.initial_seed())
    if is_started:
        torch.rand(3, generator=device.started())
    before = device.generator.get_state()
    assert_right(arguments)
    assert device.generator.get_state().equal(before)


def test_a_device_that_is_not_used_is_not_started_and_keeps_its_seed(device):
    torch.manual_seed(1)
    device.manual_seed_all(2)
    with random_state.preserved():
        torch.rand(3)
    assert device.generator.initial_seed() == 2
    device.manual_seed_all(1)
    with random_state.preserved():
        torch.manual_seed(5)
        device.manual_seed_all(5)  # as that does for a real one
    assert (device.generator.initial_seed(), device.is_used) == (1, False)
