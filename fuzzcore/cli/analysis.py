"""The commands that assess a test set, and that score, prove and harden a model."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from fuzzcore.cli import flags
from fuzzcore.cli.output import (
    SIGNALLED,
    exit_if_failed,
    new_console,
    print_lines,
    print_result,
    run_and_print,
    showing_progress,
    stdout_kept_clean,
)
from fuzzcore.errors import Interrupted, log
from fuzzcore.report import results
from fuzzcore.report.conditions import print_conditions
from fuzzcore.report.dashboard import LogView

_ProofCorpus = Annotated[
    flags.Text, typer.Option("-o", "--corpus", metavar="CORPUS", help="A new or existing corpus.")
]
_ProofGate = Annotated[
    flags.Text,
    typer.Option(metavar="SHARE", help="Exit 1 if more than this share of seeds is not proved."),
]


@flags.with_settings
def coverage(
    model: flags.TheModel,
    seeds: flags.TheSeeds,
    radius: Annotated[
        flags.Text,
        typer.Option(metavar="R", help="The radius within which neurons are proved unreachable."),
    ] = None,
    norm: Annotated[
        flags.Text, typer.Option("--norm", metavar="NORM", help="l2 (the default), linf, l1 or l0.")
    ] = None,
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """Measure how much of a model a test set covers, and list the neurons that it misses."""
    from fuzzcore.testsets.coverage import measure_coverage

    settings |= {"model": model, "seeds": seeds, "radius": radius, "norm": norm}
    with stdout_kept_clean(as_json):
        measurement = measure_coverage(settings, [LogView(new_console(stderr=True))])
    print_result(measurement, as_json, results.print_measurement)


@flags.with_settings
def rank(
    model: flags.TheModel,
    seeds: flags.TheSeeds,
    top: Annotated[
        flags.Text, typer.Option(metavar="N", help="List only the first N, or a share such as 5%.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option("-o", metavar="FILE.csv", help="Write the ranking to this file.")
    ] = None,
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """Sort inputs by how likely the model is to be wrong (DeepGini). No labels are needed."""
    from fuzzcore.testsets.rank import rank

    settings |= {"model": model, "seeds": seeds}
    path = file.expanduser() if file else None
    with stdout_kept_clean(as_json):
        ranking = rank(settings, top, [LogView(new_console(stderr=True))], path)
    if file:
        print_lines(ranking.as_dict(), as_json, f"Wrote {len(ranking.ranking):,} inputs to {file}.")
    else:
        print_result(ranking, as_json, partial(results.print_ranking, in_full=top is not None))


@flags.with_settings
def adequacy(
    model: flags.TheModel,
    seeds: flags.TheSeeds,
    mutants: Annotated[
        str, typer.Option(metavar="N", help="The most faulty models that each operator makes.")
    ] = "20",
    share: Annotated[
        str,
        typer.Option(metavar="S", help="The share of the weights, neurons or rows to change."),
    ] = "1%",
    train: Annotated[
        flags.Text,
        typer.Option(
            metavar="FILE.py:NAME",
            help="Put the faults into this training function, NAME(x, y, edit). It resumes.",
        ),
    ] = None,
    profile: Annotated[
        flags.Text, typer.Option(metavar="SEEDS", help="The labelled training data for --train.")
    ] = None,
    rng: Annotated[
        flags.Text, typer.Option(metavar="N", help="The random seed. Default: 0.")
    ] = None,
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """Measure how often a test set notices a small fault in the model (DeepMutation)."""
    from fuzzcore.testsets.adequacy import adequacy

    settings |= {"model": model, "seeds": seeds, "rng": rng, "profile": profile}
    with showing_progress(as_json, has_long_steps=train is not None) as progress:
        result = adequacy(settings, mutants, share, train, progress)
    print_result(result, as_json, results.print_adequacy)


@flags.with_settings
def conditions(
    model: flags.TheModel,
    seeds: flags.TheSeeds,
    mutator: Annotated[
        flags.Texts,
        typer.Option(
            metavar="SPEC",
            help="A transformation: fog:high=0.6. Repeatable, and takes + and -. "
            "Default: all that suit the seeds.",
        ),
    ] = None,
    levels: Annotated[
        flags.Text,
        typer.Option(metavar="N", help="The levels on each side of neutral. Default: 5."),
    ] = None,
    by: Annotated[
        flags.Texts,
        typer.Option(metavar="COLUMN", help="Also slice by this column of SEEDS. Repeatable."),
    ] = None,
    corpus: Annotated[
        flags.Text,
        typer.Option("-o", "--corpus", metavar="CORPUS", help="Keep scores and examples here."),
    ] = None,
    fail_below: Annotated[
        flags.Text, typer.Option(metavar="SCORE", help="Exit 1 if any level scores less: 80%.")
    ] = None,
    fail_above: Annotated[
        flags.Text, typer.Option(metavar="ERROR", help="Exit 1 if any level's error is greater.")
    ] = None,
    oracle: Annotated[
        flags.Texts, typer.Option(metavar="SPEC", help="What counts as a failing example.")
    ] = None,
    rng: Annotated[
        flags.Text, typer.Option(metavar="N", help="The random seed of patterns. Default: 0.")
    ] = None,
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """Score a model at each level of fog, blur, tilt and more, and name its worst slices."""
    from fuzzcore.scoring.options import ConditionOptions
    from fuzzcore.scoring.run import conditions

    options = ConditionOptions.parse(levels, by, fail_below, fail_above)
    settings.update(
        model=model, seeds=seeds, mutator=mutator, corpus=corpus, oracle=oracle, rng=rng
    )
    print_text = partial(print_conditions, corpus=corpus)
    exit_if_failed(run_and_print(partial(conditions, settings, options), as_json, print_text).gate)


@flags.with_settings
def sweep(
    model: flags.TheModel,
    seeds: flags.TheSeeds,
    mutator: Annotated[
        flags.Texts, typer.Option(metavar="SPEC", help="The transformation: rotate:low=-5,high=5.")
    ] = None,
    corpus: _ProofCorpus = None,
    fail_above: _ProofGate = None,
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """Prove or refute that each seed survives a transformation, by running every case of it."""
    from fuzzcore.verification.run import sweep

    settings.update(model=model, seeds=seeds, mutator=mutator, corpus=corpus, fail_above=fail_above)
    print_text = partial(results.print_proofs, corpus=corpus)
    exit_if_failed(run_and_print(partial(sweep, settings), as_json, print_text).gate)


@flags.with_settings
def verify(
    model: flags.TheModel,
    seeds: Annotated[flags.Text, typer.Argument(metavar="SEEDS", help=flags.SEEDS)] = None,
    vnnlib: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A VNN-LIB property to verify, in place of SEEDS."),
    ] = None,
    radius: Annotated[
        flags.Text,
        typer.Option(metavar="R", help="The radius of each seed's L-infinity ball: 3/255."),
    ] = None,
    norm: Annotated[flags.Text, typer.Option("--norm", hidden=True)] = None,
    time: Annotated[
        flags.Text,
        typer.Option(metavar="T", help="The time for each seed or property. Default: 60s."),
    ] = None,
    bounds: Annotated[
        flags.Text,
        typer.Option(metavar="NAME", help="backward (the default), relaxed, symbolic or interval."),
    ] = None,
    corpus: _ProofCorpus = None,
    fail_above: _ProofGate = None,
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """Prove or refute that a ReLU network is right near each seed, or has a VNN-LIB property."""
    from fuzzcore.verification.run import verify

    settings |= {"model": model, "seeds": seeds, "radius": radius, "norm": norm, "time": time}
    settings |= {"corpus": corpus, "fail_above": fail_above}
    work: Any = partial(verify, settings, vnnlib, bounds)  # Its result's type depends on `vnnlib`.
    if vnnlib:
        run_and_print(work, as_json, results.print_verification)
    else:
        print_text = partial(results.print_proofs, corpus=corpus)
        exit_if_failed(run_and_print(work, as_json, print_text).gate)


@flags.with_settings
def harden(
    corpus: flags.Corpus,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="OUT.onnx", help="The file to write.")
    ],
    method: Annotated[str, typer.Option(metavar="NAME", help="denoise or finetune.")] = "denoise",
    clean: Annotated[
        flags.Text, typer.Option(metavar="SEEDS", help="More clean inputs, besides the seeds.")
    ] = None,
    denoiser: Annotated[
        flags.Text, typer.Option(metavar="SIZE", help="small (the default), or paper for a GPU.")
    ] = None,
    time: Annotated[
        flags.Text, typer.Option(metavar="T", help="Train for this long in total.")
    ] = None,
    steps: Annotated[
        flags.Text, typer.Option(metavar="N", help="Train for this many steps.")
    ] = None,
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """Train a defence on the findings. Repeat the command to continue from its checkpoint."""
    from fuzzcore.hardening.harden import HardeningOptions, harden

    plan = HardeningOptions(output.expanduser(), method, denoiser, clean, steps)
    try:
        with showing_progress(as_json) as progress:
            result = harden(corpus, plan, settings | {"time": time}, progress)
    except Interrupted as interruption:
        log.info("the training is saved. Repeat the command to go on.")
        raise typer.Exit(SIGNALLED + interruption.signal) from None
    print_result(result, as_json, results.print_hardening)
