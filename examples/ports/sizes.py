"""The real models, cut-down ones with fresh weights, and seeded batches for either."""

from functools import cache
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
from transformers import AutoTokenizer

LENGTH = 16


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
        """A pretrained model reads Python's reference manual. The second row is padded."""
        tokens = random.randint(self.vocabulary, size=(2, LENGTH))
        if self.pretrained:
            text = manual(self.pretrained)
            tokens = np.stack([text[at : at + LENGTH] for at in random.randint(len(text) - LENGTH, size=2)])
        lengths = np.array([[LENGTH], [random.randint(4, LENGTH - 1)]])
        return tokens, np.where(np.arange(LENGTH) < lengths, tokens, -100)


@cache
def manual(model):
    text = " ".join(" ".join(topics[name] for name in ("execmodel", "objects", "types")).split())
    return np.array(AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids)


REAL = {
    "resnet": ResNetSize((64, 128, 256, 512), 2, 1000, 64, "timm/resnet18.a1_in1k"),
    "gpt2": GPT2Size(6, 12, 768, 1024, 50257, "distilbert/distilgpt2"),
}
SMALL = {"resnet": ResNetSize((8, 16), 1, 10, 32), "gpt2": GPT2Size(2, 12, 48, 16, 101)}


def batches(size, seed, steps=2):
    random = np.random.RandomState(seed)
    return [size.batch(random) for _ in range(steps)]
