"""The cases that `--all` runs in slow modes, and the ways to shard one operator."""

from itertools import product

# One or two cases of each thing that an execution strategy can get wrong.
REPRESENTATIVE = (
    "sgd/nesterov-decay",
    "adamw/mlp",
    "adam/amsgrad",
    "pool/avg-ceil-1d",
    "batchnorm/images",
    "loss/smoothed-ignored-weighted",
    "params/tied-adamw",
    "params/groups-scheduled-adamw",
    "clip/norm-sgd",
    "accumulate/ignored-labels-sgd",
    "scaler/sgd/momentum",
    "bf16-autocast/mlp",
    "model/convnet",
    "model/gpt-recipe",
)

# The same, for the backends that run models as graphs.
WITH_GRAPHS = (*REPRESENTATIVE, "llama/qk-norm", "experts/mixtral-packed", "lora/llama-dropout")

EXPERTS = ("experts/micro-batches", "experts/odd-sizes", "experts/idle", "experts/mixtral-packed")
HEADS = ("loss/class-weights", "loss/smoothed-ignored-weighted", "params/tied-adamw", "packing/llama")
OPERATORS = ("operator/*",)

# What one axis of a mesh splits. A mode `shard-batch` has a mesh of 2, `shard-batch-output` of 2 × 2.
ROLES = ("batch", "output", "contracted", "replicated")
STRATEGIES = {"-".join(("shard", *roles)): roles for axes in (1, 2) for roles in product(ROLES, repeat=axes)}
