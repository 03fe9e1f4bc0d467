"""The commands that judge a set of inputs."""

from pathlib import Path
from typing import Annotated

import typer

from fuzzcore.cli import flags
from fuzzcore.cli.output import console_for, print_json, showing_progress, stdout_kept_clean
from fuzzcore.report import triage
from fuzzcore.report.measurement import print_measurement
from fuzzcore.report.terminal import say
from fuzzcore.report.watch import StartingLines


def coverage(
    model: flags.TheModel,
    seeds: flags.TheSeeds,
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
    max_seeds: flags.MaxSeeds = None,
    coverage: flags.Coverage = None,
    layers: flags.Layers = None,
    profile: flags.Profile = None,
    black_box: flags.BlackBox = None,
    device: flags.Device = None,
    threads: flags.Threads = None,
    batch_size: flags.BatchSize = None,
    rate: flags.Rate = None,
    plugin: flags.Plugin = None,
    as_json: flags.Json = False,
) -> None:
    """Measure how much of a model a test set covers, in all and by layer."""
    given = flags.given(locals())
    from fuzzcore.campaign.measure import measure

    with stdout_kept_clean(as_json):
        measurement = measure(given, [StartingLines(console_for(True))])
    if as_json:
        print_json(measurement.as_dict())
    else:
        print_measurement(measurement, console_for(as_json))


def rank(
    model: flags.TheModel,
    seeds: flags.TheSeeds,
    top: Annotated[
        flags.Text, typer.Option(metavar="N", help="Only so many, or a share: 5%.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option("-o", metavar="FILE.csv", help="Write it there.")
    ] = None,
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
    max_seeds: flags.MaxSeeds = None,
    device: flags.Device = None,
    threads: flags.Threads = None,
    batch_size: flags.BatchSize = None,
    rate: flags.Rate = None,
    plugin: flags.Plugin = None,
    as_json: flags.Json = False,
) -> None:
    """Order inputs by how likely the model is to be wrong (DeepGini). It needs no labels."""
    given = flags.given(locals(), "top", "file")
    from fuzzcore.triage.rank import rank, require_writable, write_ranking

    if file:
        require_writable(file)
    with stdout_kept_clean(as_json):
        ranking = rank(given, top, [StartingLines(console_for(True))])
    if file:
        write_ranking(ranking, file)
    if as_json:
        print_json(ranking.as_dict())
    elif file:
        say(console_for(as_json), f"Wrote {len(ranking.ranking):,} inputs to {file}.")
    else:
        triage.print_ranking(ranking, top is None, console_for(as_json))


def adequacy(
    model: flags.TheModel,
    seeds: flags.TheSeeds,
    mutants: Annotated[str, typer.Option(metavar="N", help="The most by each operator.")] = "20",
    rng: Annotated[
        flags.Text, typer.Option(metavar="N", help="Draws the mutants. Default: 0.")
    ] = None,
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
    max_seeds: flags.MaxSeeds = None,
    device: flags.Device = None,
    threads: flags.Threads = None,
    batch_size: flags.BatchSize = None,
    rate: flags.Rate = None,
    plugin: flags.Plugin = None,
    as_json: flags.Json = False,
) -> None:
    """Measure how often a test set notices a small fault in the model (DeepMutation)."""
    given = flags.given(locals(), "mutants")
    from fuzzcore.triage.adequacy import adequacy

    with showing_progress(as_json) as progress:
        result = adequacy(given, mutants, progress)
    if as_json:
        print_json(result.as_dict())
    else:
        triage.print_adequacy(result, console_for(as_json))
