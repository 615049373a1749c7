"""The port: ResNet in Flax. The defaults of `Model` and `optimizer` are right; mistakes.py changes them."""

import jax
import optax
from flax import linen as nn
from sizes import ResNetSize


class UnbiasedBatchNorm(nn.BatchNorm):
    """Tracks the unbiased variance, as PyTorch does."""

    def __call__(self, x):
        kept = self.momentum * self.get_variable("batch_stats", "var")
        y = super().__call__(x)
        count = x.size // x.shape[-1]
        added = self.get_variable("batch_stats", "var") - kept
        self.put_variable("batch_stats", "var", kept + added * count / (count - 1))
        return y


class Model(nn.Module):
    size: ResNetSize
    norm: type = UnbiasedBatchNorm
    eps: float = 1e-5
    momentum: float = 0.9
    training: bool = True
    same_padding: bool = False
    shortcut: object = None  # applied to each shortcut
    reduce: object = jax.numpy.mean

    @nn.compact
    def __call__(self, images, labels):
        def conv_bn(x, conv, bn, width, kernel, stride=1):
            padding = "SAME" if self.same_padding else kernel // 2
            x = nn.Conv(width, (kernel, kernel), stride, padding, use_bias=False, name=conv)(x)
            options = {"momentum": self.momentum, "epsilon": self.eps, "use_fast_variance": False}
            return self.norm(not self.training, name=bn, **options)(x)

        x = nn.relu(conv_bn(images.transpose(0, 2, 3, 1), "stem", "stem_norm", self.size.widths[0], 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, width in enumerate(self.size.widths, start=1):
            for block in range(self.size.blocks):
                name, stride = f"stage{stage}_{block}", width // x.shape[-1]
                y = nn.relu(conv_bn(x, f"{name}_conv1", f"{name}_norm1", width, 3, stride))
                y = conv_bn(y, f"{name}_conv2", f"{name}_norm2", width, 3)
                if stride > 1:
                    x = conv_bn(x, f"{name}_project", f"{name}_norm0", width, 1, stride)
                x = nn.relu(y + (self.shortcut(x) if self.shortcut else x))
        logits = nn.Dense(self.size.classes, name="head")(x.mean((1, 2)))
        return self.reduce(optax.softmax_cross_entropy_with_integer_labels(logits, labels))


def optimizer(lr=0.01, momentum=0.9, nesterov=True, decay=5e-4, decoupled=False):
    steps = [optax.add_decayed_weights(decay), optax.trace(momentum, nesterov)]
    return optax.chain(*steps[:: -1 if decoupled else 1], optax.scale(-lr))
