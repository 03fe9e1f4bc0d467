"""The command that repeats a campaign. Files have their names, without their folders."""

import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from fuzzcore.campaign.groups import TEST_SET
from fuzzcore.corpus.claims import Terms
from fuzzcore.corpus.schema import Header
from fuzzcore.corpus.summary import Summary

_USUAL = {"findings_per_seed": 20, "black_box": False, "preset": "guided"}
_REPEATED = ("mutator", "oracle", "coverage", "scheduler")


def flags_of(header: Header, summary: Summary) -> list[tuple[str, str | None]]:
    """Each with its value, if it takes one."""
    settings: dict[str, Any] = {"weights": header.weights, **header.intake, **header.settings}
    settings |= {key: True for key in ("force", "bfloat16") if key in header.intake}
    # Only labels imply a task. Older corpora do not say whether the user named one.
    if header.labelled and settings["task"] == "classification" and "task" not in header.intake:
        settings["task"] = None
    for flag, models in header.others.items():
        settings[flag] = [
            model.name
            + "".join(f",{key}={_text(v, ':')}" for key, v in options.items() if v is not None)
            for model in models
            for options in [{"weights": model.weights, **model.options}]
        ]
    settings |= {"plugin": header.plugins, "coverage": settings["coverage"] or ["none"]}
    if all(scope.region != "ball" for scope in header.components.mutators.values()):
        settings["radius"] = None
    limits: dict[str, Any] = {name: limit for name, limit in summary.limits.items() if limit}
    searching = list(summary.mutators.values())[: header.components.searching]
    settings["mutator"] = settings["mutator"][: len(searching)]
    if summary.stopped not in limits or summary.stopped in ("time", "plateau"):
        limits = {"samples": max(1, sum(mutator["samples"] for mutator in searching))}
    flags: list[tuple[str, str | None]] = []
    for key, value in (settings | limits).items():
        if value is not None and key != "seeds" and value != _USUAL.get(key):
            for each in value if key in (*_REPEATED, *header.others, "plugin") else [value]:
                flags.append(
                    (f"--{key.replace('_', '-')}", None if each is True else _text(each, ","))
                )
    return flags


def command_for(header: Header, summary: Summary, claims: Mapping[str, Terms]) -> str:
    """A line for the search, and one for each claim."""

    def line(command: str, flags: Iterable[tuple[str, str | None]]) -> str:
        start = ["fuzzcore", command, header.model, header.intake.get("seeds", "SEEDS")]
        return shlex.join([*start, "-o", "again", *(w for flag in flags for w in flag if w)])

    flags = flags_of(header, summary)
    lines = [line("run", flags)] if header.components.searching else []
    specs = dict(zip(header.components.mutators, header.settings["mutator"], strict=True))
    shared = [flag for flag in flags if flag[0][2:].replace("-", "_") in (*TEST_SET, "oracle")]
    for name, terms in claims.items():
        if terms.radius:
            lines.append(line("verify", [*shared, ("--radius", repr(terms.radius))]))
        else:
            against = [flag for flag in flags if flag[0] == "--against"]
            lines.append(line("sweep", [*shared, *against, ("--mutator", specs[name])]))
    return "\n".join(lines)


def _text(value: object, joint: str) -> str:
    if isinstance(value, list):
        return joint.join(_text(each, joint) for each in value)
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
