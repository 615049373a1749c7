import torch


def product():
    ends = torch.tensor([1, 4], dtype=torch.int32)
    return torch.nn.functional.grouped_mm(torch.ones(4, 8), torch.ones(2, 8, 8).mT, offs=ends)


expected = product().tolist()
got = torch.compile(product, backend="aot_eager")().tolist()  # it raises
print("got", got, "expected", expected)
assert got == expected
