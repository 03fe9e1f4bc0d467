"""The hooks that a plugin may implement. Some provide components, and the others receive progress.

A name that a plugin provides has up to 64 letters, digits, "_", "-" and ".".
"""

from collections.abc import Callable, Mapping, Sequence
from importlib.resources.abc import Traversable
from typing import TYPE_CHECKING, Protocol

import pluggy

if TYPE_CHECKING:  # Importing torch would slow the commands that only read a corpus.
    from fuzzcore.contracts.components import Mutator, Oracle, Scheduler, Tracker
    from fuzzcore.contracts.task import Task
    from fuzzcore.corpus.schema.findings import Finding
    from fuzzcore.corpus.summary import Summary
    from fuzzcore.inputs.reader import Reader
    from fuzzcore.target.heads import Head
    from fuzzcore.target.model import Loader

#: The name of the entry point group, and of the package that has the built-in plugins.
PROJECT = "fuzzcore"
#: The package of the components that are passed in Python as classes or objects.
PYTHON = "python"
#: What plugins can provide. Each kind has the hook `fuzzcore_KINDs`.
PLUGIN_KINDS = (
    *("mutator", "oracle", "tracker", "scheduler", "task", "preset"),
    *("loader", "reader", "head"),
)

hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


class Hooks(Protocol):
    """The hooks. A plugin defines any of them, and marks each with `@fuzzcore.hookimpl`."""

    @_hookspec
    def fuzzcore_mutators(self) -> "Mapping[str, Callable[..., Mutator]]":
        """Provide mutators, which make new inputs from those in the queue.

        Returns:
            Factories by the names that `--mutator` takes. A factory is usually a `Mutator`
            subclass. It is called as `factory(setup, **options)`, and its parameters after `setup`
            are the options that a user can set, as in `--mutator NAME:key=value`.
        """

    @_hookspec
    def fuzzcore_oracles(self) -> "Mapping[str, Callable[..., Oracle]]":
        """Provide oracles, which decide whether the model fails on an input.

        Returns:
            Factories by the names that `--oracle` takes. Each is called as
            `factory(setup, **options)`, and returns an `Oracle`.
        """

    @_hookspec
    def fuzzcore_trackers(self) -> "Mapping[str, Callable[..., Tracker]]":
        """Provide trackers, which measure coverage and so decide which inputs join the queue.

        Returns:
            Factories by the names that `--coverage` takes. Each is called as
            `factory(setup, **options)`, and returns a `Tracker`.
        """

    @_hookspec
    def fuzzcore_schedulers(self) -> "Mapping[str, Callable[..., Scheduler]]":
        """Provide schedulers, which choose the queue's entries to mutate next.

        Returns:
            Factories by the names that `--scheduler` takes. Each is called as
            `factory(setup, **options)`, and returns a `Scheduler`.
        """

    @_hookspec
    def fuzzcore_tasks(self) -> "Mapping[str, Callable[..., Task]]":
        """Provide tasks, which say what a model's output means.

        Returns:
            Factories by the names that `--task` takes. Each is called with the campaign's
            `TaskOptions` and then the options of `--task NAME:key=value`, and returns a `Task`.
        """

    @_hookspec
    def fuzzcore_presets(self) -> Mapping[str, Traversable]:
        """Provide presets, which are named sets of components and settings.

        Returns:
            The paths of TOML files, by the names that `--preset` takes. The comment at the top of
            a file is its description in `fuzzcore plugins`.
        """

    @_hookspec
    def fuzzcore_loaders(self) -> "Mapping[str, Loader]":
        """Provide loaders, which turn a command's MODEL argument into a `Model`.

        Returns:
            `Loader` objects by name. The last plugin's loaders are asked first.
        """

    @_hookspec
    def fuzzcore_readers(self) -> "Mapping[str, Reader]":
        """Provide readers, which turn a command's SEEDS argument into inputs and labels.

        Returns:
            `Reader` objects by name. The last plugin's readers are asked first.
        """

    @_hookspec
    def fuzzcore_heads(self) -> "Mapping[str, Head]":
        """Provide heads, which prepare a family of models' inputs and decode its raw output.

        Returns:
            `Head` objects by the names that `--head` takes.
        """

    @_hookspec
    def fuzzcore_starting(self, task: str, done: int, total: int) -> None:
        """Receive the start-up's progress, a few times a second while seeds are read and checked.

        Args:
            task: A label for the work that is under way. It is not the name of a `Task`.
            done: The number of items that are done.
            total: The number of items in all.
        """

    @_hookspec
    def fuzzcore_progress(self, summary: "Summary") -> None:
        """Receive the totals after each commit: at the start, about once a second, and at the end.

        If this hook, `fuzzcore_starting` or `fuzzcore_findings` raises, the campaign goes on and
        never notifies the plugin again.

        Args:
            summary: The campaign's totals, as they were just saved.
        """

    @_hookspec
    def fuzzcore_findings(self, findings: "Sequence[Finding]") -> None:
        """Receive new findings, once they are saved.

        Args:
            findings: The findings that are new since the last commit. There is at least one.
        """
