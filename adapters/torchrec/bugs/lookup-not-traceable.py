import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

# The module that TorchRec makes of a fused table, here one of 4 rows and 4 columns.
table = SplitTableBatchedEmbeddingBagsCodegen([(4, 4, EmbeddingLocation.HOST, ComputeDevice.CPU)])
ids, offsets = torch.tensor([0]), torch.tensor([0, 1])
expected = table(ids, offsets).tolist()
got = torch.compile(table, fullgraph=True, backend="aot_eager")(ids, offsets).tolist()  # it raises
print("got", got, "expected", expected)
assert got == expected
