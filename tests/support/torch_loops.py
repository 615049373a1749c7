"""A small PyTorch net and its training loop, recorded."""

import pytest

from conformance import record

torch = pytest.importorskip("torch")
nn, optim = torch.nn, torch.optim


def net(dropout=0.0, eps=1e-5):
    torch.manual_seed(0)
    layers = nn.Linear(9, 17), nn.BatchNorm1d(17, eps), nn.Tanh(), nn.Dropout(dropout), nn.Linear(17, 3)
    return nn.Sequential(*layers)


def batches(count=3):
    generator = torch.Generator().manual_seed(1)
    return [
        (torch.randn(16, 9, generator=generator), torch.randn(16, 3, generator=generator))
        for _ in range(count)
    ]


def stepper(model, optimizer, *, clip=None, parts=1, schedule=None):
    def step(x, y):
        total = 0
        for part, target in zip(x.chunk(parts), y.chunk(parts), strict=True):
            loss = (model(part).float() - target).square().mean() / parts
            loss.backward()
            total += loss.item()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        if schedule:
            schedule.step()
        return total

    return step


def train(folder, model=None, make=optim.AdamW, *, float64=False, warm=0, loop=None, **options):
    model = model or net()
    optimizer = make(model.parameters())
    step = stepper(model, optimizer, **loop or {})
    for batch in batches(warm):
        step(*batch)
    with record(folder, model, optimizer, **options) as run:
        if float64:
            run.float64(step, *batches()[0])
        for batch in batches():
            run.step(loss=step(*batch), batch=batch)
    return folder
