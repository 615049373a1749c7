"""A series of syncs, and replicas."""

import ml_dtypes
import numpy as np
import pytest

from conformance import SyncHistory, snapshot, verify_replicas
from conformance.errors import InputError


@pytest.fixture
def versions(normal):
    """The norm moves so little that bf16 first shows it in the last."""
    start = normal(16, 16) / 50
    return [{"w": start + 1e-4 * step, "norm": np.full(16, 1 + 9e-4 * step, "f")} for step in range(6)]


def served(version):
    return {name: x.astype(ml_dtypes.bfloat16) for name, x in version.items()}


def test_a_norm_that_is_never_copied(versions):
    history = SyncHistory(target := served(versions[0]))
    for version in versions[1:5]:
        target["w"] = served(version)["w"]
        history.verify_synced(version, target).assert_ok()
    assert history.evidence().status == "inconclusive"
    assert history.evidence().diagnosis == ("no evidence in 4 syncs: norm",)

    target["w"] = served(versions[5])["w"]
    assert history.verify_synced(versions[5], target).diagnosis == ("one version behind: norm",)
    assert history.evidence().status == "fail"
    history.verify_synced(versions[5], served(versions[5])).assert_ok()
    history.evidence().assert_ok()


def test_without_the_first_target_the_first_sync_shows_nothing(versions):
    history = SyncHistory()
    assert history.evidence().status == "inconclusive"
    history.verify_synced(versions[0], served(versions[0])).assert_ok()
    assert history.evidence().diagnosis == ("no evidence in 1 sync: w, norm",)


@pytest.mark.parametrize(("lag", "words"), [(1, "one version"), (3, "3 versions")])
def test_a_target_that_lags(lag, words, versions):
    history = SyncHistory(served(versions[0]))
    for step in range(1, 6):
        result = history.verify_synced(versions[step], served(versions[max(step - lag, 0)]))
    assert result.diagnosis == (f"the target is {words} behind",)
    assert history.verify_synced(versions[5], served(versions[5 - lag])).diagnosis == result.diagnosis


def test_a_wrong_target_is_no_earlier_version(versions):
    history = SyncHistory(served(versions[0]))
    target = served(versions[1]) | {"w": served(versions[1])["w"].T}
    assert history.verify_synced(versions[1], target).diagnosis == ("transposed: w",)


def test_a_frozen_tensor_owes_no_evidence(torch):
    model = torch.nn.Linear(3, 3)
    model.bias.requires_grad_(False)
    history = SyncHistory(model)
    model.weight.data += 1
    history.verify_synced(model, snapshot(model)).assert_ok()
    history.evidence().assert_ok()


def test_replicas(versions, saved, command):
    new, old = versions[5], versions[0]
    verify_replicas(new, snapshot(new), snapshot(new, digest=True)).assert_ok()
    odd = new | {"norm": old["norm"]}
    assert verify_replicas(snapshot(new), odd, snapshot(new)).diagnosis == ("differs in replica 1: norm",)
    assert verify_replicas(snapshot(new), odd).diagnosis == ("differs in replica 0, replica 1: norm",)
    assert verify_replicas(snapshot(new), odd, select="w").ok
    assert verify_replicas(snapshot(new), {"w": new["w"]}).diagnosis == ("missing in replica 1: norm",)
    assert verify_replicas(new, served(new)).status == "fail"
    assert verify_replicas(new, new).status == "inconclusive"
    assert verify_replicas(*({"w": np.full(2, np.nan)} for _ in "ab")).status == "fail"
    with pytest.raises(InputError, match="two replicas or more"):
        verify_replicas(new)
    files = [saved(f"{index}.safetensors", each) for index, each in enumerate((new, new, old))]
    assert [command("replicas", *files[:count]).exit_code for count in (1, 2, 3)] == [2, 0, 1]
