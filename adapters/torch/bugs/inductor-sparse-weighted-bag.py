"""The docs of `torch.compile` say: "Optimizes given model/function using TorchDynamo and specified
backend."
"""

import torch

bag = torch.nn.EmbeddingBag.from_pretrained(torch.ones(1, 1), freeze=False, mode="sum", sparse=True)


def pooled(ids, weights, used):
    return bag(ids[used], torch.tensor([0]), weights[used])


arguments = torch.zeros(4, dtype=torch.int64), torch.ones(4), torch.ones(4, dtype=torch.bool)
expected = pooled(*arguments).item()
got = torch.compile(pooled, fullgraph=True)(*arguments).item()  # it raises
print("got", got, "expected", expected)
assert got == expected
