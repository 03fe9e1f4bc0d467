"""The hooks that a plugin may implement. Each either offers components or is told of progress."""

from collections.abc import Callable, Mapping, Sequence
from importlib.resources.abc import Traversable
from typing import TYPE_CHECKING, Protocol

import pluggy

if TYPE_CHECKING:
    from fuzzcore.contracts.components import Mutator, Oracle, Scheduler, Tracker
    from fuzzcore.contracts.task import Task
    from fuzzcore.corpus.schema.findings import Finding
    from fuzzcore.corpus.summary import Summary
    from fuzzcore.inputs.reader import Reader
    from fuzzcore.target.model import Loader

PROJECT = "fuzzcore"
KINDS = ("mutator", "oracle", "tracker", "scheduler", "task", "preset", "loader", "reader")

hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


class Hooks(Protocol):
    @_hookspec
    def fuzzcore_mutators(self) -> "Mapping[str, Callable[..., Mutator]]":
        """Factories `(setup, **options)`, by name."""

    @_hookspec
    def fuzzcore_oracles(self) -> "Mapping[str, Callable[..., Oracle]]":
        """Factories `(setup, **options)`, by name."""

    @_hookspec
    def fuzzcore_trackers(self) -> "Mapping[str, Callable[..., Tracker]]":
        """Factories `(setup, **options)`, by name."""

    @_hookspec
    def fuzzcore_schedulers(self) -> "Mapping[str, Callable[..., Scheduler]]":
        """Factories `(setup, **options)`, by name."""

    @_hookspec
    def fuzzcore_tasks(self) -> "Mapping[str, Callable[..., Task]]":
        """Factories `(options, **keywords)`, by name."""

    @_hookspec
    def fuzzcore_presets(self) -> Mapping[str, Traversable]:
        """TOML files of settings, by name."""

    @_hookspec
    def fuzzcore_loaders(self) -> "Mapping[str, Loader]":
        """Forms of MODEL, by name."""

    @_hookspec
    def fuzzcore_readers(self) -> "Mapping[str, Reader]":
        """Forms of SEEDS, by name."""

    @_hookspec
    def fuzzcore_starting(self, task: str, done: int, total: int) -> None:
        """Called a few times a second while seeds are read and checked."""

    @_hookspec
    def fuzzcore_progress(self, summary: "Summary") -> None:
        """Called after every commit: at the start, about once a second, and at the end."""

    @_hookspec
    def fuzzcore_findings(self, findings: "Sequence[Finding]") -> None:
        """Called with the findings that are new since the last commit, once they are saved."""
