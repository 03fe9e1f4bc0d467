"""The result of hardening, in words."""

from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table

from fuzzcore.report import words
from fuzzcore.report.terminal import say

if TYPE_CHECKING:
    from fuzzcore.hardening.harden import Hardening

_NAMES = {"before": "original", "after": "hardened", "jpeg": "JPEG 75", "bit_depth": "4 bits"}


def print_hardening(result: "Hardening", console: Console) -> None:
    say(
        console,
        f"Trained for {result.steps:,} steps ({words.duration(result.seconds)}) on "
        f"{result.trained_on['findings']:,} findings "
        f"and {result.trained_on['clean']:,} clean inputs.",
    )
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column(f"{result.measure} on held-out")
    for name in result.clean:
        table.add_column(_NAMES[name], justify="right")
    form = "{:.1%}" if result.measure == "accuracy" else "{:.3g}"
    for kind, noun in (("clean", "clean inputs"), ("findings", "findings")):
        figures = ("NaN" if v is None else form.format(v) for v in getattr(result, kind).values())
        table.add_row(f"{result.held_out[kind]:,} {noun}", *figures)
    console.print(table)
    search = result.campaign
    say(
        console,
        f"A fresh campaign of {search['queries']:,} queries on {search['seeds']:,} held-out seeds "
        f"broke {search['broken_before']:,} on the original "
        f"and {search['broken_after']:,} on the hardened model.",
    )
    for warning in result.warnings:
        say(console, warning, "bold yellow")
    what = "It includes the preprocessing, so it takes no --mean or --std"
    what = what if result.includes_model else "It is the denoiser alone: put it before the model"
    say(console, f"Wrote {result.path} and {result.weights}. {what}.")
