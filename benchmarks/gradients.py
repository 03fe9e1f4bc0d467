"""Compare a transfer campaign's gradient passes a second with a bare loop and torchattacks' VMI."""

from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import transfer
from benchmarks.support.arguments import make_parser
from benchmarks.support.campaigns import run_campaign
from benchmarks.support.data import CASES, converted_module
from benchmarks.support.timing import Alternation, fastest_loop
from fuzzcore.target.process import keep_freed_memory

#: A step of VMI takes a gradient at the input, and one at each neighbour.
_NEIGHBOURS = 3


def lenet5() -> dict[str, Any]:
    surrogate = {"model": converted_module(CASES["lenet5"].model)}
    return {"model": CASES["lenet4"].model, "seeds": CASES["lenet5"].seeds, "surrogate": surrogate}


def resnet20() -> dict[str, Any]:
    return transfer.on_cifar(200)


def resnet18() -> dict[str, Any]:
    return transfer.on_photos(8, "hf:microsoft/resnet-50")


#: By surrogate: a function for the campaign's settings, one input's shape, and batch sizes to try.
SURROGATES = {
    "lenet5": (lenet5, (1, 28, 28), (64, 128, 256, 512, 1024)),
    "resnet20": (resnet20, (3, 32, 32), (16, 32, 64, 128, 256)),
    "resnet18": (resnet18, (3, 224, 224), (2, 4, 8, 16)),
}


@torch.enable_grad()
def bare_step(module: nn.Module, inputs: Tensor) -> Tensor:
    leaf, labels = inputs.detach().requires_grad_(), torch.zeros(len(inputs), dtype=torch.int64)
    return torch.autograd.grad(nn.functional.cross_entropy(module(leaf), labels), leaf)[0]


@torch.enable_grad()
def torchattacks_step(module: nn.Module, inputs: Tensor) -> Tensor:
    import torchattacks

    attack = torchattacks.VMIFGSM(module, steps=1, N=_NEIGHBOURS)
    attacked: Tensor = attack(inputs, torch.zeros(len(inputs), dtype=torch.int64))
    return attacked


def main(arguments: list[str]) -> None:
    parser = make_parser(__doc__, SURROGATES)
    parser.add_argument("--mutators", nargs="+", default=["rmi", "vmi"])
    parser.add_argument("--seconds", type=float, default=30, help="of a campaign, with its pauses")
    options = parser.parse_args(arguments)
    keep_freed_memory()  # the command does this, so all sides get the same advantage
    for name in options.parts:
        make_settings, shape, batch_sizes = SURROGATES[name]
        settings = make_settings() | transfer.TRANSFER
        module = settings["surrogate"]["model"]
        steps = bare_step, torchattacks_step
        loops = [fastest_loop(step, module, shape, batch_sizes) for step in steps]
        for mutator in options.mutators:
            alternation = Alternation(loops, seconds=0.4)
            run = run_campaign(
                mutator=mutator, time=options.seconds, plugin=alternation, **settings
            )
            rate = run.surrogate_queries / (run.seconds - alternation.paused)
            bare_rate, vmi_rows = alternation.mean_rates()
            vmi_rate = vmi_rows * (1 + _NEIGHBOURS)
            print(
                f"{name}, {mutator}: {rate:,.0f} passes/s, {rate / bare_rate:.0%} of the bare "
                f"loop, {rate / vmi_rate:.0%} of torchattacks' VMI",
                flush=True,
            )
