"""Networks for the benchmarks. Their published weights come without their code."""

from collections.abc import Sequence

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import max_pool2d, pad, relu

from benchmarks.support.data import data_folder


class Normalised(nn.Module):
    """A network that takes images in 0..1, as the attacks of other libraries expect."""

    def __init__(
        self, module: nn.Module, mean: Sequence[float] = (0.0,), std: Sequence[float] = (1.0,)
    ) -> None:
        super().__init__()
        self.module = module
        self.mean = torch.tensor(mean).view(-1, 1, 1)
        self.std = torch.tensor(std).view(-1, 1, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        scores: Tensor = self.module((inputs - self.mean) / self.std)
        return scores


class _Block(nn.Module):
    """A residual block. Where it widens, its shortcut is a projection or is padded with zeros."""

    def __init__(self, inputs: int, outputs: int, projects: bool) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.added, self.downsample = outputs - inputs, None
        if projects and self.added:
            shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(relu(self.bn1(self.conv1(x)))))
        if self.downsample is not None:
            x = self.downsample(x)
        elif self.added:
            x = pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.added // 2, self.added // 2))
        return relu(y + x)


class _ResNet(nn.Module):
    """A ResNet for ImageNet or for CIFAR-10, with the layer names of the published weights."""

    def __init__(self, widths: tuple[int, ...], blocks: int, imagenet: bool) -> None:
        super().__init__()
        self.imagenet = imagenet
        self.head = "fc" if imagenet else "linear"
        kernel, stride = (7, 2) if imagenet else (3, 1)
        self.conv1 = nn.Conv2d(3, widths[0], kernel, stride, kernel // 2, bias=False)
        self.bn1 = nn.BatchNorm2d(widths[0])
        self.stages = [f"layer{number}" for number in range(1, len(widths) + 1)]
        inputs = widths[0]
        for name, width in zip(self.stages, widths, strict=True):
            rest = [_Block(width, width, imagenet) for _ in range(blocks - 1)]
            self.add_module(name, nn.Sequential(_Block(inputs, width, imagenet), *rest))
            inputs = width
        self.add_module(self.head, nn.Linear(widths[-1], 1000 if imagenet else 10))

    def forward(self, x: Tensor) -> Tensor:
        x = relu(self.bn1(self.conv1(x)))
        if self.imagenet:
            x = max_pool2d(x, 3, 2, 1)
        for name in self.stages:
            x = self.get_submodule(name)(x)
        return torch.as_tensor(self.get_submodule(self.head)(x.mean((2, 3))))


def cifar_resnet(depth: int) -> nn.Module:
    """Return akamaster's trained ResNet-20 or ResNet-56. It needs ImageNet's normalisation."""
    network = _ResNet((16, 32, 64), (depth - 2) // 6, imagenet=False)
    weights = load_file(data_folder() / f"cifar10/models/akamaster_resnet{depth}.safetensors")
    network.load_state_dict({key.removeprefix("module."): weights[key] for key in weights})
    return network.eval()


def resnet18() -> nn.Module:
    """Return timm's ResNet-18 for ImageNet. Its weights are downloaded."""
    from huggingface_hub import hf_hub_download

    network = _ResNet((64, 128, 256, 512), 2, imagenet=True)
    file = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    network.load_state_dict(load_file(file))
    return network.eval()
