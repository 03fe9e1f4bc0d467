"""The commands that prove or refute."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from fuzzcore.campaign.groups import SWEEP, VERIFY
from fuzzcore.cli import flags
from fuzzcore.cli.output import GATE_FAILED, SIGNALLED, console_for, print_json, showing_progress
from fuzzcore.errors import Interrupted
from fuzzcore.report.proofs import print_proofs, print_verification

_Corpus = Annotated[
    flags.Text, typer.Option("-o", "--corpus", metavar="CORPUS", help="A new or existing corpus.")
]
_Gate = Annotated[
    flags.Text, typer.Option(metavar="SHARE", help="Exit 1 if over this share is not proved.")
]


@flags.taking(SWEEP)
def sweep(
    model: flags.TheModel,
    seeds: flags.TheSeeds,
    mutator: Annotated[
        flags.Texts, typer.Option(metavar="SPEC", help="Such as rotate:low=-5,high=5.")
    ] = None,
    corpus: _Corpus = None,
    fail_above: _Gate = None,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Prove or refute each seed under a transformation, by running every distinct result."""
    from fuzzcore.proving.commands import sweep

    given |= {"model": model, "seeds": seeds, "mutator": mutator}
    _show(partial(sweep, given | {"corpus": corpus, "fail_above": fail_above}), corpus, as_json)


@flags.taking(VERIFY)
def verify(
    model: flags.TheModel,
    seeds: Annotated[flags.Text, typer.Argument(metavar="SEEDS", help=flags.SEEDS)] = None,
    vnnlib: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A property, in the place of SEEDS.")
    ] = None,
    radius: Annotated[
        flags.Text, typer.Option(metavar="R", help="Of each seed's L-infinity ball: 3/255.")
    ] = None,
    norm: Annotated[flags.Text, typer.Option("--norm", hidden=True)] = None,
    time: Annotated[
        flags.Text, typer.Option(metavar="T", help="For each seed or property. Default: 60s.")
    ] = None,
    bounds: Annotated[
        flags.Text,
        typer.Option(metavar="NAME", help="backward (the default), relaxed, symbolic or interval."),
    ] = None,
    corpus: _Corpus = None,
    fail_above: _Gate = None,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Prove or refute a property of a ReLU network, or each seed's L-infinity ball."""
    from fuzzcore.proving.commands import verify

    given |= {"model": model, "seeds": seeds, "radius": radius, "norm": norm, "time": time}
    given |= {"corpus": corpus, "fail_above": fail_above}
    _show(partial(verify, given, vnnlib, bounds), corpus, as_json)


def _show(prove: Callable[..., Any], corpus: str | None, as_json: bool) -> None:
    try:
        with showing_progress(as_json) as progress:
            result = prove(progress)
        gate = getattr(result, "gate", None)
        code = GATE_FAILED if gate and not gate["passed"] else 0
    except Interrupted as interruption:
        result, code = interruption.summary, SIGNALLED + interruption.signal
    with suppress(OSError):  # after SIGHUP there is no terminal
        if as_json:
            print_json(result.as_dict())
        elif hasattr(result, "verdict"):
            print_verification(result, console_for(as_json))
        else:
            print_proofs(result, Path(corpus) if corpus else None, console_for(as_json))
    raise typer.Exit(code)
