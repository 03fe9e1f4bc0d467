"""The commands that judge a set of inputs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fuzzcore.campaign.groups import COVERAGE, TEST_SET
from fuzzcore.cli import flags
from fuzzcore.cli.output import console_for, print_json, showing_progress, stdout_kept_clean
from fuzzcore.report import triage
from fuzzcore.report.measurement import print_measurement
from fuzzcore.report.terminal import say
from fuzzcore.report.watch import StartingLines


@flags.taking(COVERAGE)
def coverage(
    model: flags.TheModel,
    seeds: flags.TheSeeds,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Measure how much of a model a test set covers, in all and by layer."""
    given |= {"model": model, "seeds": seeds}
    from fuzzcore.campaign.measure import measure

    with stdout_kept_clean(as_json):
        measurement = measure(given, [StartingLines(console_for(True))])
    if as_json:
        print_json(measurement.as_dict())
    else:
        print_measurement(measurement, console_for(as_json))


@flags.taking(TEST_SET)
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
    from fuzzcore.triage.rank import rank

    with stdout_kept_clean(as_json):
        ranking = rank(given, top, [StartingLines(console_for(True))], file and file.expanduser())
    if as_json:
        print_json(ranking.as_dict())
    elif file:
        say(console_for(as_json), f"Wrote {len(ranking.ranking):,} inputs to {file}.")
    else:
        triage.print_ranking(ranking, top is None, console_for(as_json))


@flags.taking(TEST_SET)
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
    from fuzzcore.triage.adequacy import adequacy

    with showing_progress(as_json) as progress:
        result = adequacy(given, mutants, share, progress)
    if as_json:
        print_json(result.as_dict())
    else:
        triage.print_adequacy(result, console_for(as_json))
