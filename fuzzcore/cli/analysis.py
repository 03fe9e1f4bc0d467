"""The commands that judge a set of inputs."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from fuzzcore.campaign.flag_groups import COVERAGE, HARDEN, SWEEP, TEST_SET, VERIFY
from fuzzcore.cli import flags
from fuzzcore.cli.output import (
    GATE_FAILED,
    SIGNALLED,
    console_for,
    print_json,
    showing_progress,
    stdout_kept_clean,
)
from fuzzcore.errors import Interrupted, log
from fuzzcore.report.dashboard import print_line
from fuzzcore.report.live import StartingLines
from fuzzcore.report.results import (
    print_adequacy,
    print_hardening,
    print_measurement,
    print_proofs,
    print_ranking,
    print_verification,
)


@flags.with_flags(COVERAGE)
def coverage(
    model: flags.TheModel,
    seeds: flags.TheSeeds,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Measure how much of a model a test set covers, in all and by layer."""
    given |= {"model": model, "seeds": seeds}
    from fuzzcore.testsets.coverage import measure

    with stdout_kept_clean(as_json):
        measurement = measure(given, [StartingLines(console_for(True))])
    if as_json:
        print_json(measurement.as_dict())
    else:
        print_measurement(measurement, console_for(as_json))


@flags.with_flags(TEST_SET)
def rank(
    model: flags.TheModel,
    seeds: flags.TheSeeds,
    top: Annotated[
        flags.Text, typer.Option(metavar="N", help="Only so many, or a share: 5%.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option("-o", metavar="FILE.csv", help="Write it there.")
    ] = None,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Order inputs by how likely the model is to be wrong (DeepGini). It needs no labels."""
    given |= {"model": model, "seeds": seeds}
    from fuzzcore.testsets.rank import rank

    with stdout_kept_clean(as_json):
        ranking = rank(given, top, [StartingLines(console_for(True))], file and file.expanduser())
    if as_json:
        print_json(ranking.as_dict())
    elif file:
        print_line(console_for(as_json), f"Wrote {len(ranking.ranking):,} inputs to {file}.")
    else:
        print_ranking(ranking, top is None, console_for(as_json))


@flags.with_flags(TEST_SET)
def adequacy(
    model: flags.TheModel,
    seeds: flags.TheSeeds,
    mutants: Annotated[str, typer.Option(metavar="N", help="The most by each operator.")] = "20",
    share: Annotated[str, typer.Option(metavar="S", help="Of the weights or neurons.")] = "1%",
    rng: Annotated[
        flags.Text, typer.Option(metavar="N", help="Draws the mutants. Default: 0.")
    ] = None,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Measure how often a test set notices a small fault in the model (DeepMutation)."""
    given |= {"model": model, "seeds": seeds, "rng": rng}
    from fuzzcore.testsets.mutation_score import adequacy

    with showing_progress(as_json) as progress:
        result = adequacy(given, mutants, share, progress)
    if as_json:
        print_json(result.as_dict())
    else:
        print_adequacy(result, console_for(as_json))


_Corpus = Annotated[
    flags.Text, typer.Option("-o", "--corpus", metavar="CORPUS", help="A new or existing corpus.")
]
_Gate = Annotated[
    flags.Text, typer.Option(metavar="SHARE", help="Exit 1 if over this share is not proved.")
]


@flags.with_flags(SWEEP)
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
    from fuzzcore.verification.run import sweep

    given |= {"model": model, "seeds": seeds, "mutator": mutator}
    _show(partial(sweep, given | {"corpus": corpus, "fail_above": fail_above}), corpus, as_json)


@flags.with_flags(VERIFY)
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
    from fuzzcore.verification.run import verify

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


@flags.with_flags(HARDEN)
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
