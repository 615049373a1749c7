"""The reference: ResNet-18 in PyTorch with timm's weights, fine-tuned by SGD with Nesterov momentum."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

import conformance


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*projection if stride > 1 else ())

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + self.downsample(x)).relu()


class ResNet(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.conv1 = nn.Conv2d(3, size.widths[0], 7, 2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(size.widths[0])
        self.maxpool = nn.MaxPool2d(3, 2, padding=1)
        for stage, width in enumerate(size.widths):
            inputs = [size.widths[max(stage - 1, 0)]] + [width] * (size.blocks - 1)
            self.add_module(f"layer{stage + 1}", nn.Sequential(*(Block(each, width) for each in inputs)))
        self.fc = nn.Linear(size.widths[-1], size.classes)

    def forward(self, x):
        conv1, bn1, maxpool, *stages, fc = self.children()
        x = maxpool(bn1(conv1(x)).relu())
        for stage in stages:
            x = stage(x)
        return fc(x.mean((2, 3)))


def build(size):
    torch.manual_seed(0)
    model = ResNet(size)
    if size.pretrained:
        model.load_state_dict(load_file(hf_hub_download(size.pretrained, "model.safetensors")))
    return model


def record(folder, model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, nesterov=True, weight_decay=5e-4)

    def train_step(images, labels):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    batches = [tuple(map(torch.from_numpy, batch)) for batch in batches]
    with conformance.record(folder, model, optimizer, activations=True) as run:
        run.float64(train_step, *batches[0])
        for batch in batches:
            run.step(loss=train_step(*batch), batch=batch)
