"""The commands that only read."""

import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import fuzzcore
from fuzzcore.campaign.flag_groups import MINIMIZE, REPLAY
from fuzzcore.cli import flags
from fuzzcore.cli.output import (
    GATE_FAILED,
    SIGNALLED,
    console_for,
    print_json,
    show_summary,
    showing_progress,
    stdout_kept_clean,
)
from fuzzcore.errors import InputError, Interrupted
from fuzzcore.report.dashboard import print_line
from fuzzcore.report.format import counted
from fuzzcore.report.results import (
    print_check,
    print_comparison,
    print_details,
    print_list,
    print_minimization,
    replay_lines,
)
from fuzzcore.util.parsing import parse_share


@flags.with_flags(["fail_above"])
def status(
    corpus: flags.Corpus,
    quality: Annotated[
        bool, typer.Option("--quality", help="Also measure how visible the findings are.")
    ] = False,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Show a campaign's totals. It may be running."""
    fail_above = given.get("fail_above")
    try:
        share = None if fail_above is None else parse_share(fail_above)
    except ValueError as error:
        raise InputError(
            f"--fail-above cannot be '{fail_above}'.", f"{error}.".capitalize()
        ) from None
    opened = fuzzcore.open(corpus)
    with stdout_kept_clean(as_json):
        measured = opened.quality() if quality else None
    summary = replace(opened.summary(), quality=measured)
    if summary.claims:
        summary = replace(summary, claims=opened.claims())
    show_summary(summary.gated(share), corpus, as_json)


def pack(
    corpus: flags.Corpus,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="The pack.")],
    as_json: flags.Json = False,
) -> None:
    """Write a campaign to one file that any machine can resume. It may be running."""
    size = fuzzcore.pack(corpus, output)
    if as_json:
        print_json({"path": str(output), "bytes": size})
    else:
        print_line(
            console_for(as_json), f"Wrote {output} ({size / 1e6:,.1f} MB). To go on with it:"
        )
        print_line(console_for(as_json), f"  fuzzcore resume {shlex.quote(str(output))} -o CORPUS")


def check(
    corpus: flags.Corpus,
    salvage: Annotated[
        Path | None, typer.Option(metavar="NEW", help="Copy what is whole into this new corpus.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Verify every record of a corpus or a pack. Exits with 1 if any is damaged."""
    result = fuzzcore.check(corpus, salvage)
    if as_json:
        print_json(result.as_dict())
    else:
        print_check(result, corpus, salvage, console_for(as_json))
    if not result.whole:
        raise typer.Exit(GATE_FAILED)


@flags.with_flags(["plugin"])
def plugins(
    name: Annotated[flags.Text, typer.Argument(metavar="NAME", help="Show only this one.")] = None,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """List components and presets, with their options and origins."""
    from fuzzcore.registry.catalogue import catalogue
    from fuzzcore.registry.discovery import Registry

    with stdout_kept_clean(as_json):
        found = catalogue(Registry(given.get("plugin", ())), name)
    if as_json:
        print_json(found)
    else:
        (print_details if name else print_list)(found, console_for(as_json))


def report(
    corpus: flags.Corpus,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FILE.html", help="The page.")
    ] = Path("report.html"),
    as_json: flags.Json = False,
) -> None:
    """Write one HTML page that shows what broke. It works offline."""
    from fuzzcore.report.html.page import write_report

    size = write_report(corpus, output)
    if as_json:
        print_json({"path": str(output), "bytes": size})
    else:
        print_line(
            console_for(as_json), f"Wrote {output} ({size / 1e6:.1f} MB). Open it in a browser."
        )


@flags.with_flags(flags.FILTERS, flags.FILTERS)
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
        print_line(console_for(as_json), f"Wrote {counted(count, 'finding')} to {output}.")


@flags.with_flags(REPLAY)
def replay(
    corpus: flags.Corpus,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE.xml", help="Also write JUnit XML.")
    ] = None,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Run every finding again, on its model or another. Exits with 1 if any still fails."""
    from fuzzcore.triage.replay import replay_into

    with showing_progress(as_json) as progress:
        result = replay_into(junit, corpus, given, progress)
    if as_json:
        print_json(result.as_dict())
    for line in () if as_json else replay_lines(result):
        print_line(console_for(as_json), line)
    if result.still_failing:
        raise typer.Exit(GATE_FAILED)


@flags.with_flags(MINIMIZE)
def minimize(
    corpus: flags.Corpus,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Move each finding as close to its seed as it will go. Ctrl-C saves and stops."""
    from fuzzcore.triage.minimize.run import minimize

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
            print_minimization(result, console_for(as_json))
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
        print(f"Now dismissed: {summary.dismissed:,} of {counted(summary.findings, 'finding')}.")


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
        print_comparison(result, console_for(as_json))
    if result.gate and not result.gate["passed"]:
        raise typer.Exit(GATE_FAILED)
