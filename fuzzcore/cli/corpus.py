"""The commands that work on an existing corpus and its findings, and the list of plugins."""

import shlex
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import fuzzcore
from fuzzcore.cli import flags
from fuzzcore.cli.output import (
    GATE_FAILED,
    SIGNALLED,
    exit_if_failed,
    new_console,
    print_json,
    print_lines,
    print_result,
    print_totals,
    run_and_print,
    showing_progress,
    stdout_kept_clean,
)
from fuzzcore.report import results
from fuzzcore.report.dashboard import open_view
from fuzzcore.report.format import counted


@flags.with_settings
def status(
    corpus: flags.Corpus,
    quality: Annotated[
        bool, typer.Option("--quality", help="Also measure how visible the findings are.")
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Show the live view until the campaign stops.")
    ] = False,
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """Show a campaign's totals. The campaign may still be running."""
    from fuzzcore.corpus.reader import with_conditions
    from fuzzcore.settings.parsing import parse_settings

    share = parse_settings(settings).get("fail_above")
    if watch:
        _watch(corpus, as_json, has_gate=share is not None)
    campaign = fuzzcore.open(corpus)
    with stdout_kept_clean(as_json):
        means = campaign.quality() if quality else None
    summary = replace(campaign.summary(), quality=means).gated(share)
    if summary.claims:  # The stored summary counts each claim's seeds, but does not list them.
        summary = replace(summary, claims=campaign.claims())
    print_totals(with_conditions(summary, campaign.path), corpus, as_json)
    exit_if_failed(summary.gate)


def _watch(corpus: Path, as_json: bool, has_gate: bool) -> None:
    """Show the live view until the campaign stops. After a signal, print the totals and exit."""
    from fuzzcore.corpus.watch import watch
    from fuzzcore.target.process import deferred_signals

    console, summary = new_console(stderr=as_json), None
    with deferred_signals() as signals:

        def is_over() -> bool:
            # The console is quiet once its pipe is closed, but a gate's exit code is still wanted.
            return bool(signals) or (console.quiet and not has_gate and not as_json)

        try:
            with open_view(corpus, console, is_watching=True) as view:
                for summary in watch(corpus.expanduser(), is_over):
                    view.fuzzcore_progress(summary)
        except OSError:
            if not signals:  # After SIGHUP there is no terminal to print to.
                raise
    if signals:
        if summary is not None:
            with suppress(OSError):
                print_totals(summary, corpus, as_json)
        raise typer.Exit(SIGNALLED + signals[0])


@partial(flags.with_flags, flags=flags.FILTERS)
def findings(
    corpus: flags.Corpus,
    fixed: Annotated[
        bool, typer.Option("--fixed", help="List an earlier model's findings that are now fixed.")
    ] = False,
    uncounted: Annotated[
        bool, typer.Option("--uncounted", help="List those that a change has left out.")
    ] = False,
    as_json: flags.Json = False,
    **filters: Any,
) -> None:
    """List the findings in a table, the closest first."""
    from fuzzcore.corpus.storage.structs import without_garbage_collection
    from fuzzcore.report.findings_table import print_findings, print_findings_json
    from fuzzcore.triage.filters import Filters
    from fuzzcore.triage.listing import read_listing

    with without_garbage_collection():
        listing = read_listing(corpus, Filters(**filters), fixed, uncounted)
        if as_json:
            print_findings_json(listing, new_console())
        else:
            print_findings(listing, new_console(), corpus, may_cut="closest" not in filters)


def show(
    corpus: flags.Corpus,
    finding: Annotated[
        str, typer.Argument(metavar="FINDING", help="The finding's id, or the start of it.")
    ],
    as_json: flags.Json = False,
) -> None:
    """Draw a finding's seed, its mutant and their difference, or list a row's changed columns."""
    print_result(fuzzcore.show(corpus, finding), as_json, lambda shown, to: to.print(shown))


def pack(
    corpus: flags.Corpus,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="The pack.")],
    as_json: flags.Json = False,
) -> None:
    """Write a campaign, even a running one, to a single file that any machine can resume."""
    size = fuzzcore.pack(corpus, output)
    print_lines(
        {"path": str(output), "bytes": size},
        as_json,
        f"Wrote {output} ({size / 1e6:,.1f} MB). To go on with it:",
        f"  fuzzcore resume {shlex.quote(str(output))} -o CORPUS",
    )


def check(
    corpus: flags.Corpus,
    salvage: Annotated[
        Path | None,
        typer.Option(metavar="NEW", help="Copy the undamaged records to this new corpus."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Check every record of a corpus or a pack. Exits with 1 if any record is damaged."""
    result = fuzzcore.check(corpus, salvage)
    print_result(result, as_json, partial(results.print_check, corpus=corpus, salvage=salvage))
    if not result.whole:
        raise typer.Exit(GATE_FAILED)


@flags.with_settings
def plugins(
    name: Annotated[
        flags.Text, typer.Argument(metavar="NAME", help="Show this plugin in detail.")
    ] = None,
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """List the available components and presets, with their options and where they come from."""
    from fuzzcore.registry.discovery import Registry
    from fuzzcore.registry.options import catalogue

    with stdout_kept_clean(as_json):
        found = catalogue(Registry(settings.get("plugin", ())), name)
    if as_json:
        print_json(found)
    elif name:
        results.print_plugin_details(found, new_console())
    else:
        results.print_plugin_list(found, new_console())


def report(
    corpus: flags.Corpus,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FILE.html", help="The page.")
    ] = Path("report.html"),
    as_json: flags.Json = False,
) -> None:
    """Write an HTML page that shows what broke. The page works offline."""
    size = fuzzcore.write_report(corpus, output)
    line = f"Wrote {output} ({size / 1e6:.1f} MB). Open it in a browser."
    print_lines({"path": str(output), "bytes": size}, as_json, line)


@partial(flags.with_flags, flags=flags.FILTERS)
def export(
    corpus: flags.Corpus,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="PATH", help="A folder, or FILE.npz.")
    ],
    as_json: flags.Json = False,
    **filters: Any,
) -> None:
    """Write the findings to a folder with an index.csv, or to an .npz file."""
    with stdout_kept_clean(as_json):
        count = fuzzcore.export(corpus, output, **filters)
    line = f"Wrote {counted(count, 'finding')} to {output}."
    print_lines({"findings": count, "path": str(output)}, as_json, line)


@flags.with_settings
def replay(
    corpus: flags.Corpus,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE.xml", help="Also write JUnit XML.")
    ] = None,
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """Run every finding again, on the same model or a new one. Exits with 1 if any still fails."""
    from fuzzcore.triage.replay import replay_corpus

    with showing_progress(as_json) as progress:
        result = replay_corpus(junit, corpus, settings, progress)
    print_lines(result.as_dict(), as_json, *results.replay_lines(result))
    if result.still_failing:
        raise typer.Exit(GATE_FAILED)


@flags.with_settings
def minimize(
    corpus: flags.Folder,
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """Make each finding as close or as mild as possible. Ctrl-C saves and stops."""
    from fuzzcore.triage.minimize.run import minimize

    run_and_print(partial(minimize, corpus, settings), as_json, results.print_minimization)


def dismiss(
    corpus: flags.Folder,
    findings: Annotated[
        list[str], typer.Argument(metavar="FINDING...", help="Ids, as `findings` lists them.")
    ],
    undo: Annotated[bool, typer.Option("--undo", help="Count these findings again.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Mark findings as not real bugs. They stay in the corpus, but fail no gate."""
    summary = fuzzcore.dismiss(corpus, findings, undo)
    line = f"Now dismissed: {summary.dismissed:,} of {counted(summary.findings, 'finding')}."
    if summary.uncounted:
        line += " Uncounted findings are in neither number."
    print_lines(summary.as_dict(), as_json, line)


def compare(
    corpora: Annotated[list[Path], typer.Argument(metavar="CORPUS...", help="The baseline first.")],
    fail_if_worse: Annotated[
        bool,
        typer.Option("--fail-if-worse", help="Exit 1 if a later campaign is worse, or could be."),
    ] = False,
    as_json: flags.Json = False,
) -> None:
    """Compare later campaigns with a baseline, seed by seed, to see if a new model is worse."""
    result = fuzzcore.compare(corpora, fail_if_worse)
    print_result(result, as_json, results.print_comparison)
    exit_if_failed(result.gate)
