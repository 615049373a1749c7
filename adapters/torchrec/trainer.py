"""The training loop: backward updates the tables, and the optimizer's step the tower."""

from contextlib import nullcontext

import torch
from torch import distributed as dist
from torchrec.distributed.comm_ops import torchrec_use_sync_collectives

from conformance.spec import Arrays, Batch, Case, State, StepResult, Table
from conformance.spec.base import parts
from conformance.spec.batch import MicroBatch, make_batch

from ..torch.device import to_arrays, to_numpy
from ..torch.evidence import Watch, combined
from ..torch.execution import Execution
from ..torch.group import join
from ..torch.optimizers import build_optimizer, load_slots, read_slots
from ..torch.trainer import own_rows
from .compiling import compile_model
from .features import batch_sizes, jagged
from .model import Recommender, of_table
from .optimizers import fuse, tower_case
from .sample_weights import SampleWeights
from .sharding import distribute, placement
from .tables import ShardedTable


class TorchRecTrainer:
    def __init__(self, case: Case, sharding: str, *, compiled: str, remedied: bool) -> None:
        join("cpu")
        self.case, self.sharding = case, sharding
        self.collectives = torchrec_use_sync_collectives if remedied else nullcontext
        self.shard = dist.get_rank(), dist.get_world_size()
        tables = [part for part in parts(case) if isinstance(part, Table)]
        self.model = Recommender(case, tables)
        for table in tables:
            fuse(
                of_table(table, self.model.named_parameters()),
                case.optimizer_for(f"{table.name}.weight"),
                column_shards=dist.get_world_size() if sharding == "column_wise" else 1,
            )
        self.parallel = distribute(self.model, sharding)
        self.tables = [ShardedTable(table, case, self.parallel) for table in tables]
        self.sample_weights = [each for each in self.model.modules() if isinstance(each, SampleWeights)]

        self.params = self.model.of_tower(self.model.tower.named_parameters())
        self.buffers = self.model.of_tower(self.model.tower.named_buffers())
        self.tower_case = tower_case(case, self.params)
        self.optimizer = build_optimizer(self.tower_case, self.params, Execution(self.model.tower))
        self.signs = compile_model(self.model, compiled) if compiled else {}

    def set_state(self, state: State) -> None:
        arrays = state.params | state.buffers
        for name, tensor in {**self.params, **self.buffers}.items():
            tensor.detach().copy_(torch.tensor(arrays[name]))
        if state.slots:
            slots = {name: state.slots.get(name, {}) for name in self.params}
            load_slots(self.tower_case, self.optimizer, self.params, slots)
        for table in self.tables:
            table.load(state)

    def get_state(self) -> State:
        slots = read_slots(self.tower_case, self.optimizer, self.params)
        return State(
            to_arrays(self.params) | {table.name: table.weight() for table in self.tables},
            to_arrays(self.buffers),
            slots | {table.name: table.slots() for table in self.tables},
        )

    def train_step(self, batch: Batch) -> StepResult:
        own, watch, ranks = self._own_rows(batch), Watch(self.signs), self.shard[1]
        features = {kind: jagged(tables, own.arrays) for kind, tables in self.model.tables.items()}
        tensors = {name: torch.tensor(x) for name, x in own.arrays.items()}
        inputs = {name: tensors[name].requires_grad_() for name in own.differentiable()}

        self.model.zero_grad()
        with watch("forward"), self.collectives():
            output, loss = self.parallel(tensors, features)
        loss = loss * own.share
        with watch("backward"):
            # DDP and TorchRec take the mean over ranks, but shares are made to be summed.
            (loss * ranks).backward()
        grads = self._grads()
        self.optimizer.step()

        input_grads = to_arrays({name: x.grad / ranks for name, x in inputs.items() if x.grad is not None})
        for weights in self.sample_weights:
            input_grads |= weights.grads(own.arrays)
        placements = [placement(table.spec, table.shards, self.sharding) for table in self.tables]
        evidence = combined([*placements, *map(batch_sizes, features.values()), *watch.evidence()])
        return StepResult(
            loss=loss.item(),
            output=to_numpy(output),
            input_grads=input_grads,
            grads=grads,
            left_grads=self._grads(),
            hidden_grads=tuple(table.name for table in self.tables),
            device=str(output.device),
            engaged=evidence.holds,
            evidence=evidence.text,
            shard=self.shard,
        )

    def _own_rows(self, batch: Batch) -> MicroBatch:
        """Per-sample weights go into the model, and their indices into the batch."""
        (whole,) = batch.micro_batches
        arrays = dict(whole.arrays)
        for weights in self.sample_weights:
            weights.load(arrays)
            arrays |= weights.indices
        (own,) = own_rows(make_batch(self.case.loss, [arrays]), self.case, *self.shard).micro_batches
        return own

    def _grads(self) -> Arrays:
        return to_arrays({name: param.grad for name, param in self.params.items() if param.grad is not None})
