"""The commands that only read."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import fuzzcore
from fuzzcore.cli import flags
from fuzzcore.cli.output import (
    GATE_FAILED,
    console_for,
    print_json,
    show_summary,
    stdout_kept_clean,
)
from fuzzcore.errors import InputError
from fuzzcore.report.check import print_check
from fuzzcore.report.plugins import print_details, print_list
from fuzzcore.report.terminal import say
from fuzzcore.units import parse_share


@flags.taking(["fail_above"])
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
        say(console_for(as_json), f"Wrote {output} ({size / 1e6:,.1f} MB). To go on with it:")
        say(console_for(as_json), f"  fuzzcore resume {shlex.quote(str(output))} -o CORPUS")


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


@flags.taking(["plugin"])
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
