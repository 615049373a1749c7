"""A trainer with a user's optimizer. Its state is made by the optimizer itself, and then written over.

`load_state_dict` would put plain tensors in place of quantised ones, and the real code would never run.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conformance import spec
from conformance.adapter import BadComponent, Unsupported
from conformance.spec import Array, Arrays, Batch, State, StepResult, Storage

from ..optimizers import require_swappable
from .device import to_numpy, to_torch
from .evidence import Evidence, Watch
from .no_work import require_update, with_gradients, with_sparse_gradients
from .optimizers import grouped
from .swapped import Swapped


class _Place(NamedTuple):
    param: str
    slot: str
    holder: dict[str, Any]  # the parameter's state, or for a count of steps its group or the optimizer itself
    key: str


class WithOptimizer(Swapped):
    is_resumed = False

    def get_state(self) -> State:
        return replace(super().get_state(), storage=self._storage())

    def train_step(self, batch: Batch) -> StepResult:
        injection, checks = batch.injection, self.case.scaler or self.case.skip_nonfinite
        self.ran, self.skips = False, bool(checks and injection and not injection.after_unscaling)
        try:
            return super().train_step(batch)
        except Exception as error:
            self._refuse_if_sparse(error)
            raise

    def load(self, folder: Path) -> None:
        super().load(folder)
        self.is_resumed = True

    def _build_optimizers(self) -> list[torch.optim.Optimizer]:
        require_swappable(self.case)
        require_update(self.case)
        members = grouped(self.case, self.trainable)
        (settings, params), *others = members.items()
        optimizer = self._made(settings, list(starmap(self._group, members.items())) if others else params)
        optimizer.register_step_post_hook(self.noted(lambda *_: None))
        return [optimizer]

    def _group(self, settings: spec.Optimizer, params: list[Any]) -> dict[str, Any]:
        """With the keys that the optimizer has for these settings, as one that is made on copies shows."""
        return self._made(settings, copy.deepcopy(params)).param_groups[0] | {"params": params}

    def _made(self, settings: spec.Optimizer, params: list[Any]) -> torch.optim.Optimizer:
        optimizer = self.component.bound(settings, 1)(params)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise BadComponent(
                f"{self.component.name} has to take parameters and give a torch.optim.Optimizer"
            )
        return optimizer

    def _load_slots(self, slots: dict[str, Arrays]) -> None:
        self._step_on_the_spot()
        for param, held in slots.items():
            for place in self._places(param, {"step", *held}):
                self._write(place, held.get(place.slot))

    @torch.no_grad()
    def _step_on_the_spot(self) -> None:
        """At a rate of zero, so that a master copy of the weights stays right too."""
        weights, sparse = (
            {name: x.clone() for name, x in self.trainable.items()},
            with_sparse_gradients(self.case),
        )
        rates = [(group, group["lr"]) for group in self.optimizer.param_groups]
        for group, rate in rates:
            group["lr"] = rate * 0
        for name, x in self.trainable.items():
            x.grad = torch.ones_like(x).to_sparse(1) if name in sparse else torch.ones_like(x)
        try:
            self.optimizer.step()
        except Exception as error:
            self._refuse_if_sparse(error)
            raise
        for group, rate in rates:
            group["lr"] = rate
        for name, x in self.trainable.items():
            x.copy_(weights[name]).grad = None

    def _refuse_if_sparse(self, error: Exception) -> None:
        if with_sparse_gradients(self.case) and "sparse" in str(error).lower():
            raise Unsupported(f"{self.component.name} takes no sparse gradients") from error

    def _places(self, param: str, slots: set[str]) -> Iterator[_Place]:
        """An optimizer may count steps although the spec does not, and then its count is set too."""
        tensor = self.trainable[param]
        state = self.optimizer.state[tensor]
        group = next(g for g in self.optimizer.param_groups if any(x is tensor for x in g["params"]))
        for slot in sorted(slots, key=lambda slot: (slot != "step", slot)):
            key = self.component.stored(slot).key or slot
            holders = (state, group, vars(self.optimizer)) if slot == "step" else ()
            holder = next((each for each in holders if key in each and not callable(each[key])), state)
            if holder.get(key) is not None:
                yield _Place(param, slot, holder, key)
            elif slot in self.case.slots()[param]:
                raise self.component.missing_slot(slot, state)

    @torch.no_grad()
    def _write(self, place: _Place, array: Array | None) -> None:
        old = place.holder[place.key]
        value = (
            self.case.start.steps_done
            if place.slot == "step" or array is None
            else to_torch(array, self.device)
        )
        value = self._converted(place, self.component.stored(place.slot).encode, value)
        if not isinstance(old, Tensor):
            place.holder[place.key] = type(old)(value)
        elif old.is_sparse:
            place.holder[place.key] = value
        else:
            self._require_declared(place)
            old.copy_(torch.as_tensor(value).reshape(old.shape))

    def _read_slots(self) -> dict[str, Arrays]:
        slots: dict[str, Arrays] = {}
        for place in self._filled_places():
            self._require_declared(place)
            decode, due = self.component.stored(place.slot).decode, self.case.slots()[place.param][place.slot]
            value = torch.as_tensor(self._converted(place, decode, place.holder[place.key]))
            is_shared = place.holder is not self.optimizer.state[self.trainable[place.param]]
            if is_shared and place.param not in with_gradients(self.case):
                value = torch.tensor(self.case.start.steps_done)  # that count is of the others' steps
            slots.setdefault(place.param, {})[place.slot] = to_numpy(value).reshape(due.shape or ())
        return slots

    def _filled_places(self) -> Iterator[_Place]:
        for param, wanted in self.case.slots().items():
            if self.optimizer.state.get(self.trainable[param]):
                yield from self._places(param, set(wanted))

    def _converted(self, place: _Place, how: Any, x: Any) -> Any:
        if how is None:
            return x
        steps = [int(each.holder[each.key]) for each in self._places(place.param, {"step"})]
        settings, state = (
            self.case.optimizer_for(place.param),
            self.optimizer.state[self.trainable[place.param]],
        )
        return self.component.converted(how, x, settings, state=state, step=next(iter(steps), None))

    def _require_declared(self, place: _Place) -> None:
        stored, x = self.component.stored(place.slot), place.holder[place.key]
        if place.slot != "step" and _is_quantised(x) and not (stored.narrowed.is_quantised and stored.decode):
            raise BadComponent(
                f"{self.component.name} keeps {place.key} quantised ({type(x).__name__} of {x.dtype}). "
                f"Declare that, as in {{{place.slot!r}: Stored(bits=8, decode=lambda x: x.dequantize())}}"
            )

    def _storage(self) -> dict[str, dict[str, Storage]]:
        found: dict[str, dict[str, Storage]] = {}
        for param, slot, holder, key in self._filled_places():
            stored, x = self.component.stored(slot), holder[key]
            has_dtype = str(getattr(x, "dtype", "")) == f"torch.{stored.dtype}"
            if storage := stored.storage(
                is_narrow=_is_quantised(x) if stored.narrowed.is_quantised else has_dtype
            ):
                found.setdefault(param, {})[slot] = storage
        return found

    def _evidence_of_component(self, watch: Watch) -> Iterator[Evidence]:
        if self.skips:  # so nothing is owed
            return
        yield from super()._evidence_of_component(watch)
        seen = [storage for held in self._storage().values() for storage in held.values()]
        # Loading may widen the slots, and the steps before it have shown their format.
        if doubt := not self.is_resumed and self.component.doubt_of_storage(self.case, seen):
            yield Evidence(False, doubt)
        elif narrow := sum(storage != Storage() for storage in seen):
            yield Evidence(True, f"{narrow} slots are kept in their declared format")
        held = {key for state in self.optimizer.state.values() for key in state}
        if others := held - {place.key for place in self._filled_places()} - {"step"}:
            yield Evidence(
                True, f"its {', '.join(sorted(map(str, others)))} is judged only by its effect on the step"
            )


def _is_quantised(x: Any) -> bool:
    return isinstance(x, Tensor) and (type(x) not in (Tensor, torch.nn.Parameter) or x.element_size() == 1)
