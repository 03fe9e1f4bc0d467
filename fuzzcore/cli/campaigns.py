"""The commands that run a model. They import torch only once their arguments have been read."""

import itertools
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from fuzzcore.cli import flags
from fuzzcore.cli.output import (
    GATE_FAILED,
    console_for,
    print_json,
    show_campaign,
    show_summary,
    stdout_kept_clean,
)
from fuzzcore.report.terminal import say

_DEMO_FOLDER = "fuzzcore-demo"


def run(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help=f"{flags.MODELS}, or a campaign.toml.")
    ],
    seeds: Annotated[flags.Text, typer.Argument(metavar="SEEDS", help=flags.SEEDS)] = None,
    corpus: flags.NewCorpus = None,
    weights: flags.Weights = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    task: flags.Task = None,
    size: flags.Size = None,
    resize: flags.Resize = None,
    crop: flags.Crop = None,
    classes: flags.Classes = None,
    features: flags.Features = None,
    label: flags.Label = None,
    output: flags.Output = None,
    threshold: flags.Threshold = None,
    force: flags.Force = None,
    against: flags.Against = None,
    surrogate: flags.Surrogate = None,
    max_seeds: flags.MaxSeeds = None,
    preset: flags.Preset = None,
    radius: flags.Radius = None,
    norm: flags.Norm = None,
    mutator: flags.Mutator = None,
    oracle: flags.Oracle = None,
    scheduler: flags.Scheduler = None,
    black_box: flags.BlackBox = None,
    queue_size: flags.QueueSize = None,
    findings_per_seed: flags.FindingsPerSeed = None,
    rng: flags.Rng = None,
    coverage: flags.Coverage = None,
    layers: flags.Layers = None,
    profile: flags.Profile = None,
    time: flags.Time = None,
    samples: flags.Samples = None,
    queries: flags.Queries = None,
    plateau: flags.Plateau = None,
    device: flags.Device = None,
    threads: flags.Threads = None,
    batch_size: flags.BatchSize = None,
    rate: flags.Rate = None,
    workers: flags.Workers = None,
    cluster: flags.Cluster = None,
    checkpoint: flags.Checkpoint = None,
    log: flags.Log = None,
    new_model: flags.NewModel = None,
    resume: flags.Resume = None,
    plugin: flags.Plugin = None,
    fail_above: flags.FailAbove = None,
    as_json: flags.Json = False,
) -> None:
    """Start a campaign. Without a limit, it runs until it is interrupted."""
    _start(flags.given(locals()), as_json)


def demo(
    corpus: flags.NewCorpus = None,
    rng: flags.Rng = None,
    time: flags.Time = None,
    samples: flags.Samples = None,
    device: flags.Device = None,
    threads: flags.Threads = None,
    fail_above: flags.FailAbove = None,
    as_json: flags.Json = False,
) -> None:
    """Fuzz a bundled digit classifier for a few seconds. It needs no network and no files."""
    given = flags.given(locals())
    from fuzzcore_corpora import DEMO_CAMPAIGN

    names = (f"{_DEMO_FOLDER}-{n}" if n > 1 else _DEMO_FOLDER for n in itertools.count(1))
    given.setdefault("corpus", next(name for name in names if not Path(name).exists()))
    if not (time or samples):
        given["queries"] = 100_000
    try:
        _start(given | {"model": DEMO_CAMPAIGN}, as_json)
    except typer.Exit as ending:
        if ending.exit_code == GATE_FAILED:
            _report_into(Path(given["corpus"]).expanduser(), as_json)
        raise
    _report_into(Path(given["corpus"]).expanduser(), as_json)


def _report_into(corpus: Path, as_json: bool) -> None:
    from fuzzcore.report.page.write import write_report

    write_report(corpus, page := corpus / "report.html")
    say(console_for(as_json), f"The report is ready. Open {page} in a browser.", "bold")


def resume(
    source: flags.Corpus,
    corpus: flags.NewCorpus = None,
    model: flags.Model = None,
    weights: flags.Weights = None,
    against: flags.Against = None,
    surrogate: flags.Surrogate = None,
    time: flags.Time = None,
    samples: flags.Samples = None,
    queries: flags.Queries = None,
    plateau: flags.Plateau = None,
    device: flags.Device = None,
    threads: flags.Threads = None,
    batch_size: flags.BatchSize = None,
    rate: flags.Rate = None,
    workers: flags.Workers = None,
    cluster: flags.Cluster = None,
    checkpoint: flags.Checkpoint = None,
    log: flags.Log = None,
    new_model: flags.NewModel = None,
    force: flags.Force = None,
    plugin: flags.Plugin = None,
    fail_above: flags.FailAbove = None,
    as_json: flags.Json = False,
) -> None:
    """Go on with a campaign. Limits count from now; without any, it finishes its budget."""
    given = flags.given(locals())
    from fuzzcore.corpus.reader import Corpus

    opened, into = Corpus(given.pop("source")), given.pop("corpus", None)
    into = into and Path(into).expanduser()
    from fuzzcore.campaign.resume import resume
    from fuzzcore.campaign.settings import Resumption, checked

    going_on = partial(resume, opened, checked(Resumption, given), into=into)
    show_campaign(going_on, into or source, as_json)


def merge(
    sources: Annotated[list[Path], typer.Argument(metavar="SOURCE...", help="Corpora or packs.")],
    corpus: Annotated[
        Path, typer.Option("-o", "--corpus", metavar="CORPUS", help="A new folder, or a SOURCE.")
    ],
    model: flags.Model = None,
    weights: flags.Weights = None,
    plugin: flags.Plugin = None,
    as_json: flags.Json = False,
) -> None:
    """Unite campaigns on one model and its seeds: their findings, queues, coverage and counts."""
    given = flags.given(locals())
    from fuzzcore.campaign.api import merge

    with stdout_kept_clean(as_json):
        summary = merge(**given)
    show_summary(summary, corpus, as_json)


def prune(
    corpus: flags.Corpus,
    model: flags.Model = None,
    weights: flags.Weights = None,
    against: flags.Against = None,
    surrogate: flags.Surrogate = None,
    device: flags.Device = None,
    threads: flags.Threads = None,
    batch_size: flags.BatchSize = None,
    rate: flags.Rate = None,
    plugin: flags.Plugin = None,
    as_json: flags.Json = False,
) -> None:
    """Cut a campaign's queue down to what its coverage needs. Findings and coverage stay."""
    given = flags.given(locals())
    from fuzzcore.campaign.api import prune

    with stdout_kept_clean(as_json):
        pruning = prune(**given)
    if as_json:
        print_json(pruning.as_dict())
    else:
        print(f"Kept {pruning.queue:,} of {pruning.queue_before:,} entries besides the seeds.")


def _start(arguments: dict[str, Any], as_json: bool) -> None:
    from fuzzcore.campaign.settings import user_settings

    given = user_settings(arguments)
    from fuzzcore.campaign.requeue import run

    show_campaign(partial(run, given), given.get("corpus", Path()), as_json)
