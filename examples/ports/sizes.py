"""The real models, cut-down ones with fresh weights, and seeded batches for either."""

from typing import NamedTuple

import numpy as np


class ResNetSize(NamedTuple):
    widths: tuple[int, ...]
    blocks: int
    classes: int
    pixels: int
    pretrained: str = ""

    def batch(self, random):
        images = random.standard_normal((4, 3, self.pixels, self.pixels)).astype(np.float32)
        return images, random.randint(self.classes, size=4)


class GPT2Size(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int
    vocabulary: int
    pretrained: str = ""

    def batch(self, random):
        tokens = random.randint(self.vocabulary, size=(2, 12))
        lengths = np.array([[12], [random.randint(4, 11)]])
        return tokens, np.where(np.arange(12) < lengths, tokens, -100)


REAL = {
    "resnet": ResNetSize((64, 128, 256, 512), 2, 1000, 64, "timm/resnet18.a1_in1k"),
    "gpt2": GPT2Size(6, 12, 768, 1024, 50257, "distilbert/distilgpt2"),
}
SMALL = {"resnet": ResNetSize((8, 16), 1, 10, 32), "gpt2": GPT2Size(2, 12, 48, 16, 101)}


def batches(size, seed, steps=2):
    random = np.random.RandomState(seed)
    return [size.batch(random) for _ in range(steps)]
