"""What only a series of syncs can show: a target that lags, and a tensor that was never put to the test."""

import hashlib
from collections import deque
from collections.abc import Collection, Iterable

import numpy as np
from msgspec.structs import replace

from conformance.frameworks.gathering import gathering
from conformance.results.check import CheckResult
from conformance.results.finding import Finding, status_of
from conformance.results.text import counted, some
from conformance.tensors.digests import Digest, Entries, digest
from conformance.tensors.name_map import MapLike, map_label, open_map
from conformance.tensors.tensor import LazyTensor
from conformance.tensors.values import copied
from conformance.weights.selection import Select, patterns_of
from conformance.weights.sources import snapshot
from conformance.weights.sync_rows import Sent, expected, is_rounded, rows_of
from conformance.weights.sync_sides import Sync, open_sync
from conformance.weights.synced import causes, judged

VERSIONS = 64  # that are remembered
_SAMPLES = 4  # of the merged or quantised tensors that failed, which no digest can stand for

_Version = dict[str, bytes]  # what a right target held, or would have held


class SyncHistory:
    """Checks each sync of a loop as `verify_synced` does, and remembers digests of the earlier ones.

    Args:
        target: The target before the first sync. Without it, that sync gives no evidence.
        map: As for `verify_synced`.
        select: As for `verify_synced`.
    """

    def __init__(self, target: object = None, *, map: MapLike | None = None, select: Select = ()) -> None:
        self._opening = open_map(map), map_label(map), patterns_of(select)
        self._start = None if target is None else snapshot(target, digest=True)
        self._held: Entries = {}  # by the target, at the last check
        self._versions: deque[_Version] = deque(maxlen=VERSIONS)
        self._samples: list[Sent] = []
        self._rows: dict[str, Finding] = {}
        self._shown: set[str] = set()
        self._syncs = 0

    def verify_synced(self, source: object, target: object) -> CheckResult:
        """Checks the sync that has just happened, against the target as it was at the last call."""
        with gathering(), np.errstate(all="ignore"):
            sides = open_sync(source, target, None if self._held else self._start, *self._opening)
            result, items = judged(sides._replace(olds=self._held or sides.olds), self._opening[0])
            states = {row.tensor: row.state for row in result.rows}
            held = {name: digest(tensor) for name, tensor in sides.received.tensors.items()}
            held |= {item.name: digest(item.target) for item in items if item.name not in held}
            failed = {item.name: item for item in items if states[item.name] not in ("ok", "no evidence")}
            if not self._versions:
                self._versions.append({x.name: _key(digest(x.previous)) for x in items if x.previous})
            keys = {item.name: _key(held[item.name]) for item in items}
            version = {name: key for name, key in keys.items() if name not in failed}
            version |= {name: _key(digest(expected(x))) for name, x in failed.items() if not is_rounded(x)}
            if version == self._versions[-1] and not self._samples:  # the same weights, checked again
                self._versions.pop()
            result = self._with_lags(result, keys, failed)
            self._samples = _samples(failed.values())
        self._versions.append(version)
        self._held, self._syncs = dict(held), self._syncs + 1
        self._shown |= {item.name for item in items if item.previous and states[item.name] == "ok"}
        self._rows = {row.tensor: _unless_fixed(row, sides, self._shown) for row in result.rows}
        return result

    def evidence(self) -> CheckResult:
        """Passes once every tensor that trains has had to change in some sync, and the last sync was right.

        Until then it is inconclusive, and each tensor that a sync could have skipped unseen is `no evidence`.
        """
        rows = [
            replace(row, state="ok" if name in self._shown else "no evidence", message="")
            if row.state in ("ok", "no evidence")
            else row
            for name, row in self._rows.items()
        ]
        unseen = [row.tensor for row in rows if row.state == "no evidence"]
        never = f"no evidence in {counted(self._syncs, 'sync')}: {some(unseen) or 'nothing was checked'}"
        is_shown, wrong = bool(self._shown) and not unseen, [row for row in rows if not row.ok]
        diagnosis = [f"wrong at the last sync: {some(row.tensor for row in wrong)}"] if wrong else []
        return CheckResult(
            check="synced",
            status=status_of(rows, evidence=is_shown),
            diagnosis=(*diagnosis, *([] if is_shown else [never])),
            rows=tuple(rows),
        )

    def _with_lags(self, result: CheckResult, held: _Version, failed: dict[str, Sent]) -> CheckResult:
        """Names the earlier version that the whole target holds, or else that each wrong tensor does."""
        if not failed:
            return result
        earlier = list(reversed(self._versions))
        again = [x._replace(target=failed[x.name].target) for x in self._samples if x.name in failed]
        if again and all(row.ok for row in rows_of(again, lambda _: "")):
            earlier[0] = held | earlier[0]

        def lag(names: Collection[str]) -> int:
            fits = (all(version.get(name) == held[name] for name in names) for version in earlier)
            return next((steps for steps, fit in enumerate(fits, 1) if fit), 0)

        whole = lag(held)
        lags = {name: _behind(steps) for name in failed if (steps := whole or lag([name]))}
        rows = [
            replace(x, state="stale", cause=lags[x.tensor]) if x.tensor in lags else x for x in result.rows
        ]
        if whole:
            others = [row for row in rows if not row.ok and row.tensor not in lags]
            diagnosis = [f"the target is {_behind(whole)}", *(causes(others) if others else ())]
        else:
            diagnosis = list(causes(rows))
        return replace(result, status=status_of(rows), diagnosis=tuple(diagnosis), rows=tuple(rows))


def _behind(steps: int) -> str:
    return "one version behind" if steps == 1 else f"{steps} versions behind"


def _key(found: Digest) -> bytes:
    return hashlib.sha256(found.key).digest()[:8]


def _samples(failed: Iterable[Sent]) -> list[Sent]:
    """Copies of the smallest sources, to try the next target against."""
    rounded = sorted(filter(is_rounded, failed), key=lambda item: item.source.size)[:_SAMPLES]
    sources = ((x, copied(x.source)) for x in rounded if isinstance(x.source, LazyTensor))
    return [
        Sent(
            item.name, source, source, None, None, [(copied(low), copied(high)) for low, high in item.bounds]
        )
        for item, source in sources
    ]


def _unless_fixed(row: Finding, sides: Sync, shown: set[str]) -> Finding:
    """No sync will ever have to change a frozen tensor, and it need not change a buffer."""
    roles = {sides.sent.roles.get(origin) for origin in sides.mapped.origins.get(row.tensor, ())}
    is_fixed = row.ok and roles and roles <= {"frozen", "buffer"} and row.tensor not in shown
    return replace(row, state="ignored", message="it does not train") if is_fixed else row
