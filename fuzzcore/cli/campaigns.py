"""The commands that run a model. They import torch only once their arguments have been read."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fuzzcore.campaign.flag_groups import LOADING, MACHINE, OTHERS
from fuzzcore.cli import flags
from fuzzcore.cli.output import (
    GATE_FAILED,
    console_for,
    print_json,
    show_campaign,
    show_summary,
    stdout_kept_clean,
    throttled,
)
from fuzzcore.report.dashboard import print_line
from fuzzcore.target.calls import set_deadline

if TYPE_CHECKING:  # so that --help is quick
    from fuzzcore.corpus.summary import Summary

_DEMO_FOLDER = "fuzzcore-demo"
_RESUMING = (
    *(*LOADING, *OTHERS, *MACHINE, "corpus", "time", "samples", "queries", "plateau", "fail_above"),
    *("workers", "cluster", "checkpoint", "log", "new_model", "force", "bfloat16"),
)


@flags.with_flags(flags.SETTINGS)
def run(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help=f"{flags.MODELS}, or a campaign.toml.")
    ],
    seeds: Annotated[flags.Text, typer.Argument(metavar="SEEDS", help=flags.SEEDS)] = None,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Start a campaign. Without a limit, it runs until it is interrupted."""
    _start(given | {"model": model, "seeds": seeds}, as_json)


@flags.with_flags(("corpus", "rng", "time", "samples", "device", "threads", "fail_above"))
def demo(
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Fuzz a bundled digit classifier for a few seconds, and write a report. It works offline."""
    from fuzzcore_corpora import DEMO_CAMPAIGN

    names = (f"{_DEMO_FOLDER}-{n}" if n > 1 else _DEMO_FOLDER for n in itertools.count(1))
    given.setdefault("corpus", next(name for name in names if not Path(name).exists()))
    if not given.keys() & {"time", "samples"}:
        given["queries"] = 100_000
    try:
        _start(given | {"model": DEMO_CAMPAIGN}, as_json)
    except typer.Exit as ending:
        if ending.exit_code == GATE_FAILED:
            _report_into(Path(given["corpus"]).expanduser(), as_json)
        raise
    _report_into(Path(given["corpus"]).expanduser(), as_json)


def _report_into(corpus: Path, as_json: bool) -> None:
    from fuzzcore.report.html.page import write_report

    write_report(corpus, page := corpus / "report.html")
    print_line(console_for(as_json), f"The report is ready. Open {page} in a browser.", "bold")


@flags.with_flags(_RESUMING)
def resume(
    source: flags.Corpus,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Go on with a campaign. Limits count from now; without any, it finishes its budget."""
    from fuzzcore.corpus.reader import Corpus

    opened, into = Corpus(source), given.pop("corpus", None)
    into = into and Path(into).expanduser()
    from fuzzcore.campaign.resume import resume
    from fuzzcore.campaign.settings import RunOptions, checked
    from fuzzcore.corpus.schema.counters import LIMITS
    from fuzzcore.verification.run import check_proofs, resume_proofs

    def going_on(listeners: Sequence[Any]) -> "Summary":
        settings = checked(RunOptions, given)
        _watch_start_up(settings if settings.keys() & set(LIMITS) else opened.summary().limits)
        if opened.header.components.searching:
            return resume(opened, settings, listeners, into, check_proofs=check_proofs)
        return resume_proofs(opened, settings, into, throttled(listeners[0].fuzzcore_starting))

    show_campaign(going_on, into or source, as_json)


@flags.with_flags(LOADING)
def merge(
    sources: Annotated[list[Path], typer.Argument(metavar="SOURCE...", help="Corpora or packs.")],
    corpus: Annotated[
        Path, typer.Option("-o", "--corpus", metavar="CORPUS", help="A new folder, or a SOURCE.")
    ],
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Unite campaigns on one model and its seeds: their findings, queues, coverage and counts."""
    from fuzzcore.api import merge

    with stdout_kept_clean(as_json):
        summary = merge(sources, corpus, **given)
    show_summary(summary, corpus, as_json)


@flags.with_flags((*LOADING, *OTHERS, *MACHINE))
def prune(
    corpus: flags.Corpus,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Cut a campaign's queue down to what its coverage needs. Findings and coverage stay."""
    from fuzzcore.api import prune

    with stdout_kept_clean(as_json):
        pruning = prune(corpus, **given)
    if as_json:
        print_json(pruning.as_dict())
    else:
        print(f"Kept {pruning.queue:,} of {pruning.queue_before:,} entries besides the seeds.")


def _watch_start_up(limits: Mapping[str, Any]) -> None:
    """The start-up does not count against a time limit, but a hang in it ends after one."""
    if seconds := [limits[name] for name in ("time", "plateau") if limits.get(name)]:
        set_deadline(min(seconds))


def _start(arguments: dict[str, Any], as_json: bool) -> None:
    from fuzzcore.campaign.settings import parse_user_settings

    given = parse_user_settings(arguments)
    _watch_start_up(given)
    from fuzzcore.campaign.run import run
    from fuzzcore.verification.run import check_proofs

    show_campaign(
        partial(run, given, check_proofs=check_proofs), given.get("corpus", Path()), as_json
    )
