"""How far rounding alone can move each element: the spread of the oracle when it runs with noise."""

from collections.abc import Callable, Hashable, Iterator
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.expect.noise import Noise
from conformance.oracle.tensor import Tensor
from conformance.spec import Array
from conformance.spec.precision import Precision

MEMBERS = 32
_STAGES = (4, 6, 8, 10, 12, 16, MEMBERS)  # after so many members, the judge may have seen enough

_BATCH_ELEMENTS = 2**19  # members run together while their arrays stay about this small

Key = TypeVar("Key", bound=Hashable)


class Ensemble(Generic[Key]):
    """The exact run, and the noisy ones as far as they have been asked for."""

    @np.errstate(all="ignore")  # injected infinities, and branches that `where` discards
    def __init__(
        self,
        precision: Precision,
        elements: int,
        run: Callable[[Arithmetic], dict[Key, Tensor]],
        products: str | None = None,
    ) -> None:
        self.exact = {key: tensor.numpy() for key, tensor in run(Arithmetic()).items()}
        self.members = 0  # that have run
        self.together = next(n for n in (MEMBERS, 8, 1) if n == 1 or n * elements <= _BATCH_ELEMENTS)
        # A cache may stand in for the computing of the sums up to so many members.
        self.recall: Callable[[int, Callable[[], dict[Key, Array]]], dict[Key, Array]] = lambda _, do: do()
        self._squares: dict[Key, Array] = {}
        self._run, self._precision, self._products = run, precision, products
        self._context = copy_context()  # the faults that are planted now may be gone when a member runs

    def grow(self) -> None:
        members = next(n for n in _STAGES if n > self.members and n % self.together == 0)
        self._squares, self.members = self.recall(members, partial(self._summed_up_to, members)), members

    def least_sigma(self, key: Key) -> Array:
        """As if the members that have not run were exact. They can only add to it."""
        return np.asarray(np.sqrt(self._squares[key] / (MEMBERS // self.together)))

    def sigma(self, key: Key) -> Array:
        while self.members < MEMBERS:
            self.grow()
        return self.least_sigma(key)

    @np.errstate(all="ignore")
    def _summed_up_to(self, members: int) -> dict[Key, Array]:
        squares = {key: np.full(x.shape, self._squares.get(key, 0.0)) for key, x in self.exact.items()}
        for seed in range(self.members // self.together, members // self.together):
            noise = Noise(self._precision, self.together, seed, self._products)
            for key, tensor in self._context.run(self._run, noise).items():
                distances = tensor.value - self.exact[key]
                distances *= distances
                squares[key] += distances[0] if len(distances) == 1 else distances.sum(0) / len(distances)
        return squares


@dataclass(frozen=True)
class Pending:
    """A σ that is measured only as far as the judge needs it. To NumPy it is the whole σ."""

    ensemble: Ensemble[Any]
    key: Hashable
    adjust: Callable[[Array], Array] = np.asarray  # it must not shrink where σ grows

    def floors(self) -> Iterator[tuple[Array, float]]:
        """Ever closer lower bounds, each with the share of the members that is in it. σ itself is not one."""
        if not self.ensemble.members:
            self.ensemble.grow()
        while self.ensemble.members < MEMBERS:
            yield self.adjust(self.ensemble.least_sigma(self.key)), self.ensemble.members / MEMBERS
            self.ensemble.grow()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.adjust(self.ensemble.sigma(self.key)), dtype)


Sigma = Array | float | Pending


def adjusted(sigma: Sigma, adjust: Callable[[Array], Array]) -> Sigma:
    """`adjust(sigma)`, without measuring one that is pending."""
    if isinstance(sigma, Pending):
        return replace(sigma, adjust=lambda x: adjust(sigma.adjust(x)))
    return adjust(np.asarray(sigma))


def roughly(sigma: Sigma) -> Array:
    """From the members that have run, or the first few."""
    if isinstance(sigma, Pending):
        for floor, share in sigma.floors():
            return np.asarray(floor / np.sqrt(share))
    return np.asarray(sigma)


def zero_where(mask: Array, sigma: Sigma) -> Sigma:
    return adjusted(sigma, lambda x: np.where(mask, 0.0, x))


class Estimate(NamedTuple):
    value: Array  # exact
    sigma: Sigma = 0.0  # per element, the root mean square distance of the noisy runs from it


def spread(
    precision: Precision,
    elements: int,
    run: Callable[[Arithmetic], dict[Key, Tensor]],
    *,
    bounded: bool,
    products: str | None = None,
    lazily: bool = False,
) -> dict[Key, Estimate]:
    """`lazily` leaves σ pending, if the members are too large to run all at once."""
    ensemble = Ensemble(precision, elements, run, products)
    if not bounded:
        return {key: Estimate(value) for key, value in ensemble.exact.items()}
    sigma = partial(Pending, ensemble) if lazily and ensemble.together < MEMBERS else ensemble.sigma
    return {key: Estimate(value, sigma(key)) for key, value in ensemble.exact.items()}
