"""Whole models, trained as people train them."""

from collections.abc import Iterator

from conformance.cases.nets import CONVNET, GPT, MNISTNET, RESNET
from conformance.cases.optimizers import FRESH
from conformance.spec import SGD, AdamW, Case, ClipNorm, Cosine, CrossEntropy, Group


def cases() -> Iterator[Case]:
    yield MNISTNET.case("model/mnistnet", optimizer=SGD(lr=0.1), steps=2)
    yield CONVNET.case("model/convnet", optimizer=AdamW(lr=0.01))
    yield CONVNET.case("model/convnet-fresh", optimizer=AdamW(lr=0.001), start=FRESH)
    yield RESNET.case("model/resnet", optimizer=SGD(lr=0.1, momentum=0.9, weight_decay=5e-4))
    yield GPT.case("model/gpt", optimizer=AdamW(lr=0.003))
    yield GPT.case(
        "model/gpt-recipe",
        loss=CrossEntropy(ignore_index=-100),
        optimizer=AdamW(lr=0.003, beta2=0.95, weight_decay=0.1),
        groups=(Group("*.bias", AdamW(lr=0.003, beta2=0.95, weight_decay=0.0)),),
        schedule=Cosine(10),
        clip=ClipNorm(1.0),
    )
