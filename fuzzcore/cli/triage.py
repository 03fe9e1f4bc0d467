"""The commands for what a campaign has found."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from fuzzcore.cli import flags
from fuzzcore.cli.output import (
    GATE_FAILED,
    SIGNALLED,
    console_for,
    print_json,
    showing_progress,
    stdout_kept_clean,
)
from fuzzcore.errors import Interrupted
from fuzzcore.report import triage, words
from fuzzcore.report.terminal import say


def report(
    corpus: flags.Corpus,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FILE.html", help="The page.")
    ] = Path("report.html"),
    as_json: flags.Json = False,
) -> None:
    """Write one HTML page that shows what broke. It works offline."""
    from fuzzcore.report.page.write import write_report

    size = write_report(corpus, output)
    if as_json:
        print_json({"path": str(output), "bytes": size})
    else:
        say(console_for(as_json), f"Wrote {output} ({size / 1e6:.1f} MB). Open it in a browser.")


def export(
    corpus: flags.Corpus,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="PATH", help="A folder, or FILE.npz.")
    ],
    label: flags.OnlyLabel = None,
    predicted: flags.OnlyPredicted = None,
    mutator: flags.OnlyMutator = None,
    oracle: flags.OnlyOracle = None,
    region: flags.OnlyRegion = None,
    max_distance: flags.MaxDistance = None,
    closest: flags.Closest = None,
    dismissed: flags.Dismissed = None,
    as_json: flags.Json = False,
) -> None:
    """Write findings as images or rows with an index.csv, or as arrays."""
    filters = flags.given(locals(), "corpus", "output")
    from fuzzcore.triage.export import export

    with stdout_kept_clean(as_json):
        count = export(corpus, output, **filters)
    if as_json:
        print_json({"findings": count, "path": str(output)})
    else:
        say(console_for(as_json), f"Wrote {words.counted(count, 'finding')} to {output}.")


def replay(
    corpus: flags.Corpus,
    model: flags.Model = None,
    weights: flags.Weights = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    output: flags.Output = None,
    threshold: flags.Threshold = None,
    against: flags.Against = None,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE.xml", help="Also write JUnit XML.")
    ] = None,
    device: flags.Device = None,
    threads: flags.Threads = None,
    batch_size: flags.BatchSize = None,
    rate: flags.Rate = None,
    plugin: flags.Plugin = None,
    as_json: flags.Json = False,
) -> None:
    """Run every finding again, on its model or another. Exits with 1 if any still fails."""
    given = flags.given(locals(), "corpus", "junit")
    from fuzzcore.triage.junit import replay_into

    with showing_progress(as_json) as progress:
        result = replay_into(junit, corpus, given, progress)
    if as_json:
        print_json(result.as_dict())
    for line in () if as_json else triage.replay_lines(result):
        say(console_for(as_json), line)
    if result.still_failing:
        raise typer.Exit(GATE_FAILED)


def minimize(
    corpus: flags.Corpus,
    model: flags.Model = None,
    weights: flags.Weights = None,
    against: flags.Against = None,
    black_box: flags.BlackBox = None,
    time: flags.Time = None,
    queries: flags.Queries = None,
    device: flags.Device = None,
    threads: flags.Threads = None,
    batch_size: flags.BatchSize = None,
    rate: flags.Rate = None,
    plugin: flags.Plugin = None,
    as_json: flags.Json = False,
) -> None:
    """Move each finding as close to its seed as it will go. Ctrl-C saves and stops."""
    given, code = flags.given(locals(), "corpus"), 0
    from fuzzcore.triage.minimize.driver import minimize

    try:
        with showing_progress(as_json) as progress:
            result = minimize(corpus, given, progress)
    except Interrupted as interruption:
        result, code = interruption.summary, SIGNALLED + interruption.signal
    with suppress(OSError):  # after SIGHUP there is no terminal
        if as_json:
            print_json(result.as_dict())
        else:
            triage.print_minimization(result, console_for(as_json))
    raise typer.Exit(code)


def dismiss(
    corpus: flags.Corpus,
    findings: Annotated[
        list[str], typer.Argument(metavar="FINDING...", help="Ids, from the report.")
    ],
    undo: Annotated[bool, typer.Option("--undo", help="Count them again.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Mark findings as no real bugs. They stay in the corpus, and fail no gate."""
    from fuzzcore.triage.dismiss import dismiss

    summary = dismiss(corpus, findings, undo)
    if as_json:
        print_json(summary.as_dict())
    else:
        print(
            f"Now dismissed: {summary.dismissed:,} of {words.counted(summary.findings, 'finding')}."
        )


def compare(
    corpora: Annotated[list[Path], typer.Argument(metavar="CORPUS...", help="The baseline first.")],
    fail_if_worse: Annotated[
        bool, typer.Option("--fail-if-worse", help="Exit 1 if a later one is worse, beyond chance.")
    ] = False,
    as_json: flags.Json = False,
) -> None:
    """Show campaigns side by side, paired by seed."""
    from fuzzcore.triage.compare import compare

    result = compare(corpora, fail_if_worse)
    if as_json:
        print_json(result.as_dict())
    else:
        triage.print_comparison(result, console_for(as_json))
    if result.gate and not result.gate["passed"]:
        raise typer.Exit(GATE_FAILED)
