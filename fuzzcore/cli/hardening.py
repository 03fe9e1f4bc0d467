"""The command that trains a defence."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fuzzcore.campaign.groups import HARDEN
from fuzzcore.cli import flags
from fuzzcore.cli.output import SIGNALLED, console_for, print_json, showing_progress
from fuzzcore.errors import Interrupted, log
from fuzzcore.report.hardening import print_hardening


@flags.taking(HARDEN)
def harden(
    corpus: flags.Corpus,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="OUT.onnx", help="The result.")],
    method: Annotated[str, typer.Option(metavar="NAME", help="denoise or finetune.")] = "denoise",
    clean: Annotated[
        flags.Text, typer.Option(metavar="SEEDS", help="More clean inputs, besides the seeds.")
    ] = None,
    denoiser: Annotated[
        flags.Text, typer.Option(metavar="SIZE", help="small (the default), or paper for a GPU.")
    ] = None,
    time: Annotated[
        flags.Text, typer.Option(metavar="T", help="Train for this long in all.")
    ] = None,
    steps: Annotated[flags.Text, typer.Option(metavar="N", help="Train for so many steps.")] = None,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Train a defence from the findings. Run again, it goes on from its checkpoint."""
    from fuzzcore.hardening.harden import Plan, harden

    plan = Plan(output.expanduser(), method, denoiser, clean, steps)
    try:
        with showing_progress(as_json) as progress:
            result = harden(corpus, plan, given | {"time": time}, progress)
    except Interrupted as interruption:
        log.info("the training is saved. Repeat the command to go on.")
        raise typer.Exit(SIGNALLED + interruption.signal) from None
    if as_json:
        print_json(result.as_dict())
    else:
        print_hardening(result, console_for(as_json))
