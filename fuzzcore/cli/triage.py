"""The commands for what a campaign has found."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from fuzzcore.campaign.groups import MINIMIZE, REPLAY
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


@flags.taking(flags.FILTERS, flags.FILTERS)
def export(
    corpus: flags.Corpus,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="PATH", help="A folder, or FILE.npz.")
    ],
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Write findings as images or rows with an index.csv, or as arrays."""
    from fuzzcore.triage.export import export

    with stdout_kept_clean(as_json):
        count = export(corpus, output, **given)
    if as_json:
        print_json({"findings": count, "path": str(output)})
    else:
        say(console_for(as_json), f"Wrote {words.counted(count, 'finding')} to {output}.")


@flags.taking(REPLAY)
def replay(
    corpus: flags.Corpus,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE.xml", help="Also write JUnit XML.")
    ] = None,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Run every finding again, on its model or another. Exits with 1 if any still fails."""
    from fuzzcore.triage.junit import replay_into

    with showing_progress(as_json) as progress:
        result = replay_into(junit, corpus, given, progress)
    if as_json:
        print_json(result.as_dict())
    for line in () if as_json else triage.replay_lines(result):
        say(console_for(as_json), line)
    if result.still_failing:
        raise typer.Exit(GATE_FAILED)


@flags.taking(MINIMIZE)
def minimize(
    corpus: flags.Corpus,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Move each finding as close to its seed as it will go. Ctrl-C saves and stops."""
    from fuzzcore.triage.minimize.driver import minimize

    code = 0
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
