"""The commands that start, continue, merge and prune campaigns.

They import torch last, so that a wrong argument is reported without a wait.
"""

import itertools
import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import fuzzcore
from fuzzcore.cli import flags
from fuzzcore.cli.output import (
    exit_if_failed,
    new_console,
    print_lines,
    print_totals,
    run_campaign,
    stdout_kept_clean,
)
from fuzzcore.report.format import counted
from fuzzcore.report.terminal import print_line
from fuzzcore.target.calls import set_deadline
from fuzzcore.util.result import throttled

if TYPE_CHECKING:  # Importing NumPy would slow --help.
    from fuzzcore.corpus.summary import Summary

_DEMO_FOLDER = "fuzzcore-demo"


@flags.with_settings
def run(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help=f"{flags.MODELS}, or a campaign.toml.")
    ],
    seeds: Annotated[flags.Text, typer.Argument(metavar="SEEDS", help=flags.SEEDS)] = None,
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """Start a campaign. Without a limit, it runs until it is interrupted."""
    exit_if_failed(_start(settings | {"model": model, "seeds": seeds}, as_json).gate)


@flags.with_settings
def demo(
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """Fuzz a bundled digit classifier for a few seconds, and write a report. It works offline."""
    from fuzzcore_corpora import DEMO_CAMPAIGN

    names = (f"{_DEMO_FOLDER}-{n}" if n > 1 else _DEMO_FOLDER for n in itertools.count(1))
    settings.setdefault("corpus", next(name for name in names if not Path(name).exists()))
    if not settings.keys() & {"time", "samples"}:
        settings["queries"] = 100_000
    summary = _start(settings | {"model": DEMO_CAMPAIGN}, as_json)
    corpus = Path(settings["corpus"]).expanduser()
    page = corpus / "report.html"
    fuzzcore.write_report(corpus, page)
    print_line(new_console(as_json), f"The report is ready. Open {page} in a browser.", "bold")
    exit_if_failed(summary.gate)


@flags.with_settings
def resume(
    source: flags.Corpus,
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """Continue a campaign. New limits count from now. Without any, it finishes its old budget."""
    from fuzzcore.corpus.schema.counters import LIMITS
    from fuzzcore.settings.parsing import parse_for_resume

    corpus, folder = fuzzcore.open(source), settings.pop("corpus", None)
    into, given = (
        Path(folder).expanduser() if folder else None,
        parse_for_resume(settings, may_change=True, norm=corpus.header.settings["norm"]),
    )
    from fuzzcore.api import resume_campaign

    def campaign(listeners: Sequence[Any]) -> "Summary":
        _limit_start_up(given if given.keys() & LIMITS else corpus.summary().limits)
        progress = throttled(listeners[0].fuzzcore_starting)
        return resume_campaign(corpus, given, into, listeners, progress)

    exit_if_failed(run_campaign(campaign, into or source, as_json).gate)


@flags.with_settings
def add(
    corpus: flags.Folder,
    seeds: flags.TheSeeds,
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """Add seeds to a campaign, even a running one. Those that it has already are left out."""
    with stdout_kept_clean(as_json):
        summary = fuzzcore.add(corpus, seeds, **settings)
    _print_seeds(summary, corpus, as_json)


def drop(
    corpus: flags.Folder,
    seeds: Annotated[list[str], typer.Argument(metavar="SEED...", help="Rows or names.")],
    undo: Annotated[bool, typer.Option("--undo", help="Take these seeds back.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Take seeds out of a campaign, even a running one. Their findings stay, but do not count."""
    _print_seeds(fuzzcore.drop(corpus, seeds, undo), corpus, as_json)


def _print_seeds(after: "Summary", corpus: Path, as_json: bool) -> None:
    """Print the totals after `add` or `drop` as JSON, or else the seeds in use."""
    lines = [f"In use: {counted(after.seeds, 'seed')}, with {counted(after.findings, 'finding')}."]
    if after.stopped and after.doubts["untried"]:
        lines.append(f"To search them: fuzzcore resume {shlex.quote(str(corpus))} --time 10m")
    print_lines(after.as_dict(), as_json, *lines)


@flags.with_settings
def merge(
    sources: Annotated[list[Path], typer.Argument(metavar="SOURCE...", help="Corpora or packs.")],
    corpus: Annotated[
        Path, typer.Option("-o", "--corpus", metavar="CORPUS", help="A new folder, or a SOURCE.")
    ],
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """Combine the findings, queues, coverage and counts of campaigns on one model."""
    with stdout_kept_clean(as_json):
        summary = fuzzcore.merge(sources, corpus, **settings)
    print_totals(summary, corpus, as_json)


@flags.with_settings
def prune(
    corpus: flags.Folder,
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """Remove the queue entries that add no coverage. The findings and the coverage are kept."""
    with stdout_kept_clean(as_json):
        pruning = fuzzcore.prune(corpus, **settings)
    line = f"Kept {pruning.queue:,} of {pruning.queue_before:,} entries besides the seeds."
    print_lines(pruning.as_dict(), as_json, line)


def _limit_start_up(limits: Mapping[str, Any]) -> None:
    """Let the watchdog end a start-up that hangs, once --time or --plateau has passed.

    The start-up does not count towards the limit. The campaign sets a new deadline when it begins.
    """
    if seconds := [limits[name] for name in ("time", "plateau") if limits.get(name)]:
        set_deadline(min(seconds))


def _start(arguments: dict[str, Any], as_json: bool) -> "Summary":
    """Run a new campaign from the command's arguments, and print its totals."""
    from fuzzcore.settings.parsing import parse_for_run

    settings = parse_for_run(arguments)
    _limit_start_up(settings)
    from fuzzcore.api import EXTENSIONS
    from fuzzcore.campaign.run import start_campaign

    campaign = partial(start_campaign, settings, extensions=EXTENSIONS)
    return run_campaign(campaign, settings.get("corpus", Path()), as_json)
