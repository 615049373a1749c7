"""tinygrad as a backend of train-conformance."""

import math
from pathlib import Path

from tinygrad import Context, Tensor, nn

from conformance import spec
from conformance.adapter import Adapter, Mode
from conformance.adapters import helpers
from conformance.adapters.helpers import Pass, renamed, translate

CONV = {"in_channels": "inputs", "out_channels": "outputs", "kernel_size": "kernel"}
TABLE = {
    spec.Linear: renamed(nn.Linear, in_features="inputs", out_features="outputs"),
    spec.Conv: renamed(nn.Conv2d, **CONV),
    spec.ConvTranspose: renamed(nn.ConvTranspose2d, **CONV),
    spec.Embedding: renamed(nn.Embedding, vocab_size="rows", embed_size="width"),
    spec.BatchNorm: renamed(nn.BatchNorm, sz="features"),
    spec.LayerNorm: renamed(nn.LayerNorm, normalized_shape="features"),
    spec.RMSNorm: renamed(nn.RMSNorm, dim="features"),
    spec.GroupNorm: renamed(nn.GroupNorm, num_groups="groups", num_channels="features"),
    spec.MaxPool: renamed(Tensor.max_pool2d, kernel_size="kernel"),
    spec.AvgPool: renamed(Tensor.avg_pool2d, kernel_size="kernel", count_include_pad="count_padding"),
    spec.Flatten: lambda x: x.flatten(1),
    spec.ReLU: Tensor.relu,
    spec.LeakyReLU: renamed(Tensor.leaky_relu, neg_slope="slope"),
    spec.SiLU: Tensor.silu,
    spec.Sigmoid: Tensor.sigmoid,
    spec.Tanh: Tensor.tanh,
    spec.GELU: lambda x, tanh: x.gelu("tanh" if tanh else "none"),
    spec.MSE: lambda output, target: (output - target).square().mean(),  # tinygrad has no function for it
    spec.CrossEntropy: Tensor.sparse_categorical_crossentropy,
    spec.BCEWithLogits: Tensor.binary_crossentropy_logits,
    spec.SGD: nn.optim.SGD,
    spec.Adam: renamed(nn.optim.Adam, b1="beta1", b2="beta2"),
    spec.AdamW: renamed(nn.optim.AdamW, b1="beta1", b2="beta2"),
    spec.LAMB: renamed(nn.optim.LAMB, b1="beta1", b2="beta2"),
    spec.Muon: nn.optim.Muon,
}
OTHERS = ("residual*", "linear.tied_to", "case.frozen", "data.micro_batches", "muon.bf16_inside")


class Trainer(helpers.StateByName):
    @helpers.refusals("not allowed for Muon", "not supported for strided")
    def __init__(self, case, mode, device):
        super().__init__(case)
        self.net, self.fused = helpers.Network(case.model, TABLE), mode == "fused"
        self.params = {name: self.net.tensors[name] for name in case.trainable()}
        tensors = [x.is_param_(name in self.params) for name, x in self.net.tensors.items()]
        self.opt = translate(case.optimizer, TABLE, tensors)

    def tensor(self, name, slot):
        if not slot:
            return self.net.tensors[name]
        held = getattr(self.opt, {"momentum_buffer": "b", "exp_avg": "m", "exp_avg_sq": "v"}[slot])
        i = list(self.params).index(name)  # a fused optimizer keeps one flat tensor for all parameters
        return held[0][self.opt.pos_params[i] : self.opt.pos_params[i + 1]] if self.opt.fused else held[i]

    def unit(self, optimizer, slot):  # Muon keeps a decaying sum, where the spec has a running mean
        return 1 / (1 - optimizer.momentum) if isinstance(optimizer, spec.Muon) else 1

    def read(self, name, slot):
        if slot == "step":  # it is kept as the powers of the betas
            return round(math.log(self.opt.b2_t.item(), self.opt.b2))
        return self.tensor(name, slot).numpy()

    def write(self, name, slot, value):
        if slot == "step":
            self.opt.b1_t.assign(self.opt.b1 ** int(value)).realize()
            self.opt.b2_t.assign(self.opt.b2 ** int(value)).realize()
        else:
            tensor = self.tensor(name, slot)
            tensor.assign(value.reshape(tensor.shape)).realize()

    def backward(self, micro):
        x, target = Tensor(micro.arrays["input"]), Tensor(micro.arrays["target"])
        loss = translate(self.case.loss, TABLE, output := self.net(x), target) * micro.share
        loss.backward().realize(output, *(p.grad for p in self.opt.params))  # or each use computes them anew
        return Pass(loss.item(), output.numpy(), {name: x.grad.numpy() for name in micro.differentiable()})

    @Context(TRAINING=1)
    def train_step(self, batch):
        self.opt.zero_grad()
        passes = [self.backward(micro) for micro in batch.micro_batches]
        grads = {name: param.grad.numpy() for name, param in self.params.items()}
        self.opt.step()
        device, fused = self.opt.device.replace("PYTHON", "CPU").lower(), bool(self.opt.fused)
        return helpers.step_result(passes, grads, device, engaged=fused == self.fused, evidence=f"{fused=}")


ADAPTER = Adapter(
    name="tinygrad",
    build=Trainer,
    supports=(*helpers.features_of(TABLE), *OTHERS),
    packages=("tinygrad>=0.14",),
    modes=(Mode("eager"), Mode("fused", {"FUSE_OPTIM": "1"}, sample=("sgd/*", "adamw/*", "lamb/*"))),
    declarations=Path(__file__).with_name("declarations.toml"),
)
