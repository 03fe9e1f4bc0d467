"""Loading the plugins of a stored campaign, which may have moved between a file and a package."""

from collections.abc import Iterable

from fuzzcore.corpus.schema.header import Header
from fuzzcore.registry.discovery import Registry
from fuzzcore.settings.declarations import KINDS


def stored_registry(header: Header, plugins: Iterable[object]) -> Registry:
    """Return a registry in which the header's specs find their components, wherever those are now.

    Only installed plugins and `plugins` are loaded, so the header chooses no other code to run.
    """
    registry = Registry(plugins)
    specs = {kind: header.settings.get(key) or () for key, kind in KINDS.items()}
    for kind, of_kind in (specs | {"task": [header.task.spec]}).items():
        for spec in of_kind:
            registry.allow_move(kind, spec.partition(":")[0], header.plugins)
    return registry
