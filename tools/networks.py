"""Networks for the benchmarks, whose weights come without their code."""

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import max_pool2d, pad, relu


class _Block(nn.Module):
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
    def __init__(self, widths: tuple[int, ...], blocks: int, large: bool) -> None:
        super().__init__()
        self.large, self.head = large, "fc" if large else "linear"
        kernel, stride = (7, 2) if large else (3, 1)
        self.conv1 = nn.Conv2d(3, widths[0], kernel, stride, kernel // 2, bias=False)
        self.bn1 = nn.BatchNorm2d(widths[0])
        self.stages = [f"layer{number}" for number in range(1, len(widths) + 1)]
        for name, before, width in zip(self.stages, widths[:1] + widths, widths, strict=False):
            stage = (_Block(width if i else before, width, large) for i in range(blocks))
            self.add_module(name, nn.Sequential(*stage))
        self.add_module(self.head, nn.Linear(widths[-1], 1000 if large else 10))

    def forward(self, x: Tensor) -> Tensor:
        x = relu(self.bn1(self.conv1(x)))
        x = max_pool2d(x, 3, 2, 1) if self.large else x
        for name in self.stages:
            x = self.get_submodule(name)(x)
        return torch.as_tensor(self.get_submodule(self.head)(x.mean((2, 3))))


def resnet20() -> nn.Module:
    return _ResNet((16, 32, 64), 3, large=False)


def resnet56() -> nn.Module:
    return _ResNet((16, 32, 64), 9, large=False)


def resnet18() -> nn.Module:
    return _ResNet((64, 128, 256, 512), 2, large=True)


def trained_resnet18() -> nn.Module:
    from huggingface_hub import hf_hub_download

    network = resnet18()
    network.load_state_dict(
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    )
    return network.eval()
