"""The commands that run a model, as Python functions. Flags are keywords, with underscores.

Functions that may need gradients turn off the caller's `torch.inference_mode` while they run.
"""

import inspect
import os
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

import torch

import fuzzcore.campaign.resume
import fuzzcore.scoring.run
import fuzzcore.testsets.adequacy
import fuzzcore.testsets.rank
import fuzzcore.triage.minimize.run
import fuzzcore.verification.run
from fuzzcore.campaign.changes.add import add_seeds
from fuzzcore.campaign.keeping import working_in
from fuzzcore.campaign.merge import merge_corpora
from fuzzcore.campaign.resume import Pruning, prune_corpus
from fuzzcore.campaign.run import start_campaign
from fuzzcore.campaign.runner import Extensions
from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.scores.result import Conditions
from fuzzcore.corpus.summary import Summary, with_corpus
from fuzzcore.corpus.temporary import TemporaryCorpus
from fuzzcore.registry.objects import has_only_objects, with_specs, with_stored_specs
from fuzzcore.report.notebook import notebook_progress
from fuzzcore.scoring.options import Columns, ConditionOptions
from fuzzcore.settings.declarations import SETTINGS, Trait, settings_of, settings_with
from fuzzcore.settings.parsing import parse_for_command, parse_for_resume, parse_for_run
from fuzzcore.testsets.coverage import Measurement, measure_coverage
from fuzzcore.testsets.mutation_score import Adequacy
from fuzzcore.triage.replay import Replay, replay_corpus
from fuzzcore.util.result import Progress, no_progress
from fuzzcore.verification.context import Proofs, Verification
from fuzzcore.workers.coordinator import start_workers

if TYPE_CHECKING:
    from fuzzcore.hardening.harden import Hardening

#: What running a campaign needs from the packages above `campaign`.
EXTENSIONS = Extensions(fuzzcore.verification.run.check_proofs, start_workers)

_Path = str | os.PathLike[str]
F = TypeVar("F", bound=Callable[..., Any])


def _lists_settings(function: F) -> F:
    """Append to a command's docstring the settings that it takes, each with its flag's help.

    A setting that the docstring describes itself is left out.
    """
    docstring = inspect.getdoc(function) or ""
    entries = [
        textwrap.fill(f"{name}: {flag.help}", 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name in settings_of(function.__name__)
        if (flag := SETTINGS[name].flag) and f"\n    {name}: " not in docstring
    ]
    function.__doc__ = "\n".join([docstring, "", "Settings:", *entries])
    return function


@_lists_settings
@torch.inference_mode(False)
def run(model: object, seeds: object = None, **settings: Any) -> Summary:
    """Run a new campaign, and store it in the folder `corpus=`, or else in a temporary one.

    Without a limit such as `time=`, it runs until it is interrupted. On Ctrl-C the campaign is
    saved before KeyboardInterrupt is raised. In a notebook it shows its progress.

    A temporary corpus is deleted once the result is no longer in use. After Ctrl-C or an error it
    is kept if it has any samples, and a warning says where.

    Args:
        model: An `nn.Module`, an estimator, a function, MODEL as on the command line, or a
            campaign's TOML file. A module is run in eval mode, and is left as it was found.
        seeds: `(x, y)` or `x`, as arrays or tensors with one row for each seed, or a path. A TOML
            file may name the seeds instead.
        **settings: The flags of `fuzzcore run`. A value may be written as on the command line,
            such as `time="10m"`. A flag that is repeatable takes a list. In place of a spec, a
            component may be a class, a `functools.partial` of a class, or an object, which is
            copied.

    Returns:
        The campaign's totals. Their `corpus.findings()` yields its findings.

    Raises:
        InputError: The model, the seeds or a setting cannot be used. Nothing has been written.
        RunError: The model or a plugin failed during the campaign, which is saved up to there.

    Example:
        summary = fuzzcore.run(net, (x, y), corpus="corpus", radius=2, samples=100_000)
        print(summary.seeds_broken)
    """
    flags = with_specs({"model": model, "seeds": seeds, **settings})
    # The objects' plugin must not replace the plugins of a campaign file.
    objects = flags.pop("plugin") if has_only_objects(flags.get("plugin")) else []
    given = parse_for_run(flags)
    if objects:
        given["plugin"] = [*given.get("plugin", ()), *objects]
    # Without a checkpoint, `resume=True` could never find a campaign in a new folder.
    if "corpus" not in given and (not given.get("resume") or "checkpoint" in given):
        temporary = TemporaryCorpus()
        given["corpus"] = temporary.path
    with working_in(given.get("corpus")), notebook_progress() as (listeners, _):
        return with_corpus(start_campaign(given, listeners, EXTENSIONS), given["corpus"])


@_lists_settings
@torch.inference_mode(False)
def resume(source: _Path | None = None, corpus: _Path | None = None, **settings: Any) -> Summary:
    """Go on with a campaign. Limits apply to this call. Without any, the old budget is finished.

    `radius` changes the campaign for good. So do `mutator`, `oracle` and `coverage`, in which
    "+SPEC" adds a component and "-NAME" removes one.

    Args:
        source: The campaign's folder, or a pack. By default it is `corpus`.
        corpus: A new folder in which the campaign goes on. A pack needs one.
        **settings: The flags of `fuzzcore resume`. A model, a plugin or a component that was an
            object, and not a file, must be passed again.

    Returns:
        The totals of the whole campaign.

    Raises:
        InputError: The corpus cannot be read, its model is missing or has changed, or a setting
            cannot change once a campaign has begun.
        RunError: The model or a plugin failed during the campaign, which is saved up to there.
    """
    into = None if corpus is None else Path(corpus).expanduser()
    stored = Corpus(source or corpus or "")
    flags = with_stored_specs(settings, stored.path, settings_of("resume"))
    given = parse_for_resume(flags, may_change=True, norm=stored.header.settings["norm"])
    with working_in(into or stored.path), notebook_progress() as (listeners, progress):
        summary = resume_campaign(stored, given, into, listeners, progress)
    return with_corpus(summary, into or stored.path)


def resume_campaign(
    source: Corpus,
    given: Mapping[str, Any],
    into: Path | None,
    listeners: Sequence[object] = (),
    progress: Progress = no_progress,
) -> Summary:
    """Resume a corpus's search or, if it has none, its levels or its sweeps and verifications.

    `given` holds settings that are parsed already. `into` is a new folder to go on in, or None.
    """
    if source.header.components.searching or given.keys() & settings_with(Trait.CHANGEABLE):
        return fuzzcore.campaign.resume.resume(source, given, listeners, EXTENSIONS, into)
    if source.header.levels:
        return fuzzcore.scoring.run.resume_conditions(source, given, into, EXTENSIONS, progress)
    return fuzzcore.verification.run.resume_proofs(source, given, into, progress)


@_lists_settings
def add(corpus: _Path, seeds: object, **settings: Any) -> Summary:
    """Add seeds to a campaign, which may be running. Those that it has already are left out.

    The new seeds take the next rows, so `seed_index` and the findings' ids stay as they are.

    Args:
        corpus: The campaign's folder.
        seeds: The new seeds, in any form that `run` takes. They are read as the first seeds were.
        **settings: The flags of `fuzzcore add`. A model that was an object must be passed again.

    Returns:
        The campaign's totals after the change.

    Raises:
        InputError: The corpus or its model cannot be opened, or the seeds do not fit the campaign.
            Nothing is changed then.
    """
    path = Path(corpus).expanduser()
    given = parse_for_command("add", with_stored_specs(settings, path) | {"seeds": seeds})
    with working_in(path):
        return add_seeds(path, given)


@_lists_settings
def merge(sources: Iterable[_Path], corpus: _Path, **settings: Any) -> Summary:
    """Combine the findings, queues, coverage and counts of campaigns on one model.

    The first source keeps its rows and its findings' ids. The others' new seeds take the next rows.

    Args:
        sources: Folders of corpora, or packs.
        corpus: The folder for the result. It is either new, or one of the sources.
        **settings: The flags of `fuzzcore merge`. The model is needed only by some trackers,
            and for a black box whose campaigns share no seed.

    Returns:
        The totals of the merged campaign.

    Raises:
        InputError: A source cannot be read, or two sources differ in what counts as a finding.
    """
    paths = [Path(source).expanduser() for source in sources]
    given = parse_for_resume(with_stored_specs(settings, paths[0]) if paths else settings)
    into = Path(corpus).expanduser()
    with working_in(into):
        return with_corpus(merge_corpora(paths, into, given), into)


@_lists_settings
@torch.inference_mode(False)
def prune(corpus: _Path, **settings: Any) -> Pruning:
    """Remove the queue entries that add no coverage. The findings and the coverage are kept.

    Args:
        corpus: The campaign's folder.
        **settings: The flags of `fuzzcore prune`.

    Returns:
        The size of the queue before and afterwards.

    Raises:
        InputError: The corpus cannot be read, or its model is missing or has changed.
    """
    return prune_corpus(Corpus(corpus), parse_for_resume(with_stored_specs(settings, corpus)))


@_lists_settings
def coverage(model: object, seeds: object, **settings: Any) -> Measurement:
    """Measure how much of a model a test set covers. Nothing is written.

    Args:
        model: The model, as for `run`.
        seeds: The test set, in any form that `run` takes.
        radius: The radius of the ball around each input, within which neurons are proved to be
            unreachable. The default is that of `run`.
        **settings: The flags of `fuzzcore coverage`.

    Returns:
        The coverage by each criterion, in total and for each layer. The neurons that stay
        uncovered, and those of them that no input in any ball can reach.

    Raises:
        InputError: The model, the test set or a setting cannot be used.
    """
    return measure_coverage(with_specs({"model": model, "seeds": seeds, **settings}))


@_lists_settings
def replay(corpus: _Path, *, junit: _Path | None = None, **settings: Any) -> Replay:
    """Run every finding again, on the campaign's model or on `model=`. The corpus is not changed.

    Args:
        corpus: The campaign's folder, or a pack.
        junit: A file to which the results are also written, as JUnit XML.
        **settings: The flags of `fuzzcore replay`.

    Returns:
        Which findings still fail.

    Raises:
        InputError: The corpus cannot be read, or the model is missing or does not fit its seeds.
    """
    file = None if junit is None else Path(junit).expanduser()
    return replay_corpus(file, Path(corpus).expanduser(), with_stored_specs(settings, corpus))


@_lists_settings
@torch.inference_mode(False)
def minimize(corpus: _Path, **settings: Any) -> fuzzcore.triage.minimize.run.Minimization:
    """Move each finding as close to its seed as possible, and store it in place of the old one.

    A transformation's finding gets the mildest amount that still fails.

    Args:
        corpus: The campaign's folder.
        **settings: The flags of `fuzzcore minimize`.

    Returns:
        How much closer or milder the findings are.

    Raises:
        InputError: The corpus cannot be read, or its model is missing or has changed.
    """
    flags = with_stored_specs(settings, corpus)
    with notebook_progress() as (_, progress):
        return fuzzcore.triage.minimize.run.minimize(Path(corpus).expanduser(), flags, progress)


@_lists_settings
def rank(
    model: object, seeds: object, *, top: int | str | None = None, **settings: Any
) -> fuzzcore.testsets.rank.Ranking:
    """Sort inputs by how likely the model is to be wrong (DeepGini).

    Args:
        model: The model, as for `run`.
        seeds: The inputs, in any form that `run` takes. They need no labels.
        top: How many inputs to list, as a number or as a share such as "5%". By default, all.
        **settings: The flags of `fuzzcore rank`.

    Returns:
        The inputs, with the one that the model is least sure of first.

    Raises:
        InputError: The model, the inputs or a setting cannot be used.
    """
    return fuzzcore.testsets.rank.rank(
        with_specs({"model": model, "seeds": seeds, **settings}), top
    )


@_lists_settings
@torch.inference_mode(False)
def adequacy(
    model: object,
    seeds: object,
    *,
    mutants: int = 20,
    share: float | str = "1%",
    train: _Path | Callable[..., torch.nn.Module] | None = None,
    **settings: Any,
) -> Adequacy:
    """Measure how often a test set notices a small fault in the model (DeepMutation).

    Args:
        model: The model, as for `run`. It must not be a black box. With `train`, it only shows
            the form of the inputs and the outputs.
        seeds: The test set, in any form that `run` takes.
        mutants: The most faulty models that each operator makes.
        share: The share of the weights, neurons or training rows that a fault changes.
        train: A function `(x, y, edit)`, or "FILE.py:NAME". The faults then go into the training.
            The function builds a network, replaces it with `edit(network)`, trains it and returns
            it. `x` is a float32 tensor `[rows, *shape]` as the model takes it, with `mean` and
            `std` applied, and `y` is `[rows]` int64 classes. Each mutant's result is saved, so a
            repeated call goes on where the last one stopped.
        profile: The labelled training data for `train`. Default: the test set itself.
        rng: The random seed. Default: 0.
        **settings: The flags of `fuzzcore adequacy`.

    Returns:
        The mutation score, in total and for each operator.

    Raises:
        InputError: The model, the test set, the training function or a setting cannot be used.
        RunError: The training function failed on changed data. Finished mutants are saved.
    """
    flags = with_specs({"model": model, "seeds": seeds, **settings})
    return fuzzcore.testsets.adequacy.adequacy(flags, mutants, share, train)


@_lists_settings
@torch.inference_mode(False)
def conditions(
    model: object,
    seeds: object,
    *,
    levels: int | None = None,
    by: str | Columns = (),
    fail_below: float | str | None = None,
    fail_above: float | str | None = None,
    **settings: Any,
) -> Conditions:
    """Score a model at each level of some transformations, and name the slices that do worst.

    Args:
        model: The model, as for `run`. Only its outputs are used.
        seeds: The seeds, as for `run`. Without labels, their own answers count as right.
        levels: The number of levels on each side of a transformation's neutral amount. Default: 5.
        by: The columns of the seeds' table to slice by, besides the class. A dict gives the values
            itself, as in `{"camera": values}`, with one for each row of the seeds.
        fail_below: The result's gate fails if any level's score is below this, such as "80%".
        fail_above: The same for a score that is an error.
        mutator: The transformations, such as "fog:high=0.6". Default: all that suit the seeds.
        oracle: What counts as a failing example. It does not change the scores.
        corpus: A folder for the scores and the mildest failures. A repeated call goes on with it.
            Without one, nothing is written.
        rng: The random seed of patterns and positions. Default: 0.
        **settings: The flags of `fuzzcore conditions`.

    Returns:
        The task's score at each level, with its interval, and the worst slices.

    Raises:
        InputError: The model, the seeds or a setting cannot be used.
        RunError: The model or a plugin failed. The corpus is saved up to there.

    Example:
        result = fuzzcore.conditions(net, (x, y), mutator=["fog", "rotate"])
        print([level["score"] for level in result.conditions["fog"]])
    """
    options = ConditionOptions.parse(levels, by, fail_below, fail_above)
    flags = with_specs({"model": model, "seeds": seeds, **settings})
    with working_in(flags.get("corpus")), notebook_progress() as (_, progress):
        return fuzzcore.scoring.run.conditions(flags, options, progress)


@_lists_settings
@torch.inference_mode(False)
def sweep(model: object, seeds: object, **settings: Any) -> Proofs:
    """Prove or refute that each seed survives a transformation, by running every case of it.

    Args:
        model: The model, as for `run`.
        seeds: The seeds, as for `run`.
        mutator: The transformation, such as "rotate:low=-5,high=5".
        corpus: A new or existing corpus for the results. Without one, nothing is written.
        fail_above: The result's gate fails if more than this share of the seeds is not proved.
        **settings: The flags of `fuzzcore sweep`.

    Returns:
        A verdict for each seed.

    Raises:
        InputError: The model, the seeds or a setting cannot be used.
    """
    flags = with_specs({"model": model, "seeds": seeds, **settings})
    with working_in(flags.get("corpus")), notebook_progress() as (_, progress):
        return fuzzcore.verification.run.sweep(flags, progress)


@overload
def verify(model: object, *, vnnlib: _Path, **settings: Any) -> Verification: ...
@overload
def verify(model: object, seeds: object, **settings: Any) -> Proofs: ...
@_lists_settings
@torch.inference_mode(False)
def verify(
    model: object,
    seeds: object = None,
    *,
    vnnlib: _Path | None = None,
    bounds: str | None = None,
    **settings: Any,
) -> Proofs | Verification:
    """Prove or refute that a ReLU network is right near each seed, or has a VNN-LIB property.

    Args:
        model: The network, as for `run`.
        seeds: The seeds, as for `run`.
        vnnlib: A file with a VNN-LIB property to verify, in place of the seeds.
        bounds: "backward" (the default), "relaxed", "symbolic" or "interval".
        radius: The radius of each seed's L-infinity ball, such as "3/255".
        norm: Only "linf" is allowed.
        time: The time for each seed, or for the property. Default: 60 seconds.
        corpus: A new or existing corpus for the results. Without one, nothing is written.
        fail_above: The result's gate fails if more than this share of the seeds is not proved.
        **settings: The flags of `fuzzcore verify`.

    Returns:
        A verdict for each seed or, with `vnnlib`, the verdict on the property.

    Raises:
        InputError: The network has a layer that cannot be verified, or the seeds, the property or
            a setting cannot be used.
    """
    file = None if vnnlib is None else Path(vnnlib).expanduser()
    flags = with_specs({"model": model, "seeds": seeds, **settings})
    with working_in(flags.get("corpus")), notebook_progress() as (_, progress):
        return fuzzcore.verification.run.verify(flags, file, bounds, progress)


@_lists_settings
@torch.inference_mode(False)
def harden(
    corpus: _Path,
    output: _Path,
    *,
    method: str = "denoise",
    denoiser: str | None = None,
    clean: object = None,
    steps: int | None = None,
    **settings: Any,
) -> "Hardening":
    """Train a defence on the findings, and measure it. A repeated call goes on from its checkpoint.

    Args:
        corpus: The campaign's folder, or a pack.
        output: The ONNX file to which the defended model is written.
        method: "denoise" trains a denoiser in front of the model. "finetune" trains a copy of it.
        denoiser: "small" (the default), or "paper" for a GPU.
        clean: More clean inputs besides the seeds, in any form that `run` takes.
        steps: Train for this many steps.
        time: Train for this long in total.
        **settings: The flags of `fuzzcore harden`.

    Returns:
        How the model does with the defence and without it.

    Raises:
        InputError: The corpus, its task, its model or a setting cannot be used for training.
    """
    from fuzzcore.hardening.harden import HardeningOptions, harden  # onnx is slow to import.

    plan = HardeningOptions(Path(output).expanduser(), method, denoiser, clean, steps)
    return harden(Path(corpus).expanduser(), plan, with_stored_specs(settings, corpus))
