"""What the plugins offer, as plain data for `fuzzcore plugins`."""

import inspect
import itertools
from typing import Any

from fuzzcore.errors import InputError, suggest
from fuzzcore.registry.discovery import PluginEntry, Registry
from fuzzcore.registry.hooks import KINDS
from fuzzcore.registry.options import options_of


def catalogue(registry: Registry, name: str | None = None) -> dict[str, Any]:
    """Everything by kind or, given a name, only what is called so."""
    offers = [offer for kind in KINDS for offer in registry.offers(kind)]
    chosen = [offer for offer in offers if name in (None, offer.name, offer.full_name)]
    if name is not None and not chosen:
        raise InputError(
            f"no plugin offers anything called '{name}'.",
            suggest(name, (offer.name for offer in offers)),
        )
    by_kind = {f"{kind}s": [_entry(o) for o in chosen if o.kind == kind] for kind in KINDS}
    broken = [{"origin": origin, "error": error} for origin, error in registry.broken.items()]
    return by_kind | {"broken": broken}


def _entry(offer: PluginEntry) -> dict[str, Any]:
    entry = {"name": offer.name, "package": offer.package, "origin": offer.origin}
    if offer.kind == "preset":
        lines = offer.value.read_text(encoding="utf-8-sig").splitlines()
        comment = list(itertools.takewhile(lambda line: line.startswith("#"), lines))
        description = "\n".join(line.lstrip("# ") for line in comment)
        settings = "\n".join(lines[len(comment) :]).strip()
        return entry | {"description": description, "settings": settings}
    entry["description"] = inspect.cleandoc(offer.value.__doc__ or "")
    if offer.kind in ("loader", "reader"):
        return entry | {"form": getattr(offer.value, "form", offer.name)}
    options = [
        {"name": option.name, "values": option.values, "default": option.default_text}
        for option in options_of(offer).values()
    ]
    return entry | {"options": options}
