"""The keys of a corpus's records, its header, and the comparison of two headers.

A mutator's or an oracle's spec holds only the options that the user typed, so equal specs do not
show that the component still means the same. `changes` compares what the components declared.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field

from fuzzcore.corpus.storage.records import (
    Record,
    by_key,
    expect,
    from_json,
    stored_as,
    stored_dataclass,
)
from fuzzcore.inputs.frame import Frame
from fuzzcore.util.outputs import same_outputs
from fuzzcore.util.paths import stored_spec, without_folders

FORMAT = 2

# The keys of the records. One that ends in a slash is a prefix. Stored keys are part of the format,
# so some, here and in the classes, differ from their names in the code.
HEADER = "header"
SEED_TABLE = "seeds"
SEED_BLOCK = "seeds/"
#: The prefix of the second copies of the header and the seed table, which a salvage needs.
SPARE = "spare/"
CLASS_NAMES = "classes"
SUMMARY = "summary"
RESUME_STATE = "progress"
HISTORY = "history"
COUNTERS = "origin/"
SEED_FLAGS = "marks"
DISMISSALS = "dismissals"
PROOFS = "claims"
SCORES = "scores"
COMPONENT = "component/"
QUEUE = "queue/"
FINDING = "finding/"
EXAMPLE = "example/"
#: Put before FINDING and EXAMPLE, for an earlier model's finding that the current model lacks.
RETIRED = "retired/"
#: Put before FINDING and EXAMPLE, for a finding that the campaign as it is now does not count.
UNCOUNTED = "uncounted/"

#: The oracle that a finding names if the model raised.
EXCEPTION = "exception"
#: The settings that hold lists of component specs.
SPEC_SETTINGS = ("mutator", "oracle", "coverage", "scheduler")

#: Where a mutant lies: inside the ball around its seed, or among the seed's transformations.
Region = Literal["ball", "transform"]
#: The form of a task's labels and predictions: one class number, one value for each of the
#: model's outputs, or any other array.
AnswerKind = Literal["class", "values", "other"]
Count = Annotated[int, Field(ge=0, lt=2**63)]


def digest(*values: object) -> str:
    """Return 32 hexadecimal digits that identify some JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


@stored_dataclass(frozen=True)
class Fingerprint:
    """The hash and the size of a model's file, by which another machine can find the file."""

    sha256: str = stored_as("sha256")
    size: int = stored_as("size")

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(hashlib.file_digest(file, "sha256").hexdigest(), path.stat().st_size)


@stored_dataclass(frozen=True)
class MutatorInfo:
    """What a reader must know of a mutator, whose plugin it does not load."""

    region: Region = stored_as("region")
    #: What a transformation may do, in words.
    limits: str = stored_as("limits")
    #: Whether the mutator's changes are noise, which a denoiser can learn to remove.
    additive: bool = stored_as("additive", default=False)
    #: Whether the mutator never searches, as it belongs to a sweep, a verification or `conditions`.
    proof_only: bool = stored_as("idle", default=False)
    #: Whether the mutator needs the model of --generator to make a mutant.
    uses_generator: bool = stored_as("uses_generator", default=False)
    #: Whether a mutant's right answer may differ from its seed's, so that a person must check it.
    needs_review: bool = stored_as("needs_review", default=False)
    #: The ids of the seeds in use that the mutator cannot search.
    excluded: list[Count] = stored_as("excluded", default_factory=list)
    #: How often the mutator was removed or added again. Odd means removed. As a count, it keeps
    #: the latest state in a merge.
    removals: Count = stored_as("removals", default=0)
    #: The spec of a removed mutator, which the settings no longer list.
    spec: str = stored_as("spec", default="")

    def __post_init__(self) -> None:
        object.__setattr__(self, "limits", without_folders(self.limits))

    @property
    def is_removed(self) -> bool:
        """Whether the mutator stays in the header only for its counters and its findings."""
        return self.removals % 2 == 1

    @property
    def searches(self) -> bool:
        return not (self.proof_only or self.is_removed)


@stored_dataclass(frozen=True)
class Declaration:
    """What a mutator or an oracle meant when the campaign began."""

    #: The value of each option, including those that were left at their defaults.
    options: dict[str, Any] = stored_as("options")
    #: A plugin oracle's claim. A built-in oracle has none here, because a release may reword it.
    claim: str | None = stored_as("claim", default=None)
    #: The campaign's regions, and the names of its models of --against. The claim's wording may
    #: depend on these, so two claims are compared only if their contexts are equal.
    context: list[str] = stored_as("context", default_factory=list)
    #: Whether a mutator defines `admits`, the check that a mutant is within the mutator's limits.
    admits: bool = stored_as("admits", default=False)


@stored_dataclass(frozen=True)
class Components:
    """The campaign's components by name, in the order of the settings' lists of specs."""

    mutators: Annotated[dict[str, MutatorInfo], Field(min_length=1)] = stored_as("mutators")
    oracles: list[str] = stored_as("oracles")
    trackers: list[str] = stored_as("trackers")
    #: The ball, in words.
    ball: str = stored_as("ball")
    #: What the oracles require of a sample, in words.
    claim: str = stored_as("claim")
    #: The keys are "mutator/NAME" and "oracle/NAME". It is empty in a corpus of format 1.
    declared: dict[str, Declaration] = stored_as("declared", default_factory=dict)
    #: Whether any oracle has `compares_seeds`.
    compares_seeds: bool = stored_as("compares_seeds", default=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "claim", without_folders(self.claim))

    @property
    def searching(self) -> int:
        """How many mutators search. They come first, before those of proofs and removed ones."""
        return sum(mutator.searches for mutator in self.mutators.values())


@stored_dataclass(frozen=True)
class OtherModel:
    """A model that was given with --against, --surrogate or --generator."""

    name: str = stored_as("name")
    #: The name of the file of weights, if there is one.
    weights: str | None = stored_as("weights")
    #: The digest of the weights.
    digest: str = stored_as("digest")
    fingerprint: Fingerprint | None = stored_as("fingerprint")
    options: dict[str, Any] = stored_as("options")
    #: Some of a generator's outputs for fixed codes. They show a change that `digest` does not.
    sample: list[float] = stored_as("sample", default_factory=list)


@stored_dataclass(frozen=True)
class TaskInfo:
    """What a reader must know of the campaign's task, whose plugin it does not load."""

    name: str = stored_as("name")
    #: The plugin as "PACKAGE/NAME", with its options. A path among them becomes a reference,
    #: which `restore_spec` resolves.
    spec: str = stored_as("spec")
    answer_kind: AnswerKind = stored_as("answer_kind")
    #: The task's `state_dict()`.
    state: dict[str, Any] = stored_as("state")
    #: A digest of the task's code. It is "" for a built-in task.
    code: str = stored_as("code", default="")
    #: How the user's labels were saved, so that an export can write that form.
    label_form: dict[str, Any] = stored_as("label_form", default_factory=dict)
    #: The task's `has_gallery`.
    has_gallery: bool = stored_as("gallery", default=False)
    #: The name of the task's usual score, and whether a lower one is better.
    score_name: str = stored_as("score_name", default="")
    score_is_error: bool = stored_as("score_is_error", default=False)
    #: What `Task.tests_enough` says of the seeds with which the model began.
    tests_enough: bool = stored_as("tests_enough", default=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "spec", stored_spec(self.spec))

    @property
    def is_of_format_1(self) -> bool:
        """Whether it is one of the two built-in tasks that format 1 had too."""
        return self.spec.startswith("fuzzcore/") and self.answer_kind != "other"

    @property
    def has_classes(self) -> bool:
        """Whether each label and each prediction is one class number."""
        return self.answer_kind == "class"

    @property
    def has_values(self) -> bool:
        """Whether each label and each prediction is a row of numbers, in the scores' units."""
        return self.answer_kind == "values"


@stored_dataclass(frozen=True)
class Edit:
    """One change that a user has made to a campaign, such as more seeds or another radius."""

    #: The Unix time.
    time: float = stored_as("time")
    #: The campaign's samples until then.
    samples: Count = stored_as("samples")
    text: str = stored_as("text")


@stored_dataclass(frozen=True)
class Header:
    """The definition of a campaign. It holds no path, and never makes a reader load code."""

    id: str = stored_as("id")
    #: How often the header was rewritten, such as for a new model or in a merge.
    revision: Count = stored_as("revision")
    #: The settings that define the campaign, with its radius and its components filled in.
    settings: dict[str, Any] = stored_as("settings")
    components: Components = stored_as("components")
    task: TaskInfo = stored_as("task")
    #: The input space, as JSON.
    space: dict[str, Any] = stored_as("space")
    #: The number of scores that the model gives for one input.
    outputs: Annotated[int, Field(ge=1)] = stored_as("outputs")
    #: Whether the seeds came with labels.
    labelled: bool = stored_as("labelled")
    #: Whether --profile was given.
    profiled: bool = stored_as("profiled")
    #: The names of the model's, the weights' and the plugins' files, for display only.
    model: str = stored_as("model")
    weights: str | None = stored_as("weights")
    plugins: list[str] = stored_as("plugins")
    #: The file name of SEEDS under `seeds`, and the flags for reading it, for display only.
    seed_arguments: dict[str, str] = stored_as("intake")
    #: The current model's id. Findings and counters carry it, to show which model they are about.
    model_id: str = stored_as("model_id")
    #: Digests of the model's weights and of its code.
    weights_digest: str = stored_as("weights_digest")
    definition_digest: str = stored_as("definition_digest")
    fingerprint: Fingerprint | None = stored_as("fingerprint")
    #: The extra models, under `against`, `surrogate` and `generator`.
    extra_models: dict[str, list[OtherModel]] = stored_as("others")
    #: What the first run measured of the model, such as whether its answers repeat.
    model_traits: dict[str, Any] = stored_as("habits")
    #: The model's layer map as JSON, if a component needed it.
    layer_map: dict[str, Any] | None = stored_as("anatomy")
    #: The releases of fuzzcore and torch that started the campaign.
    versions: dict[str, str] = stored_as("versions")
    #: Where an image must lie in a file to pass unchanged through the seeds' resizing and cropping.
    #: It is None for other inputs, and if format 1 left it to a model that was not loaded since.
    frame: Frame | None = stored_as("frame", default=None)
    #: The changes since the campaign began, the oldest first.
    edits: list[Edit] = stored_as("changes", default_factory=list)
    #: The number of seeds with which the campaign began, or None if it has no others.
    first_seeds: Annotated[int, Field(ge=1)] | None = stored_as("first_seeds", default=None)
    #: The value of --levels if `conditions` made the corpus, and otherwise None.
    levels: Annotated[int, Field(ge=1)] | None = stored_as("levels", default=None)

    def __post_init__(self) -> None:
        """Replace each path in a component's options by a reference. `restore_spec` resolves it."""
        kinds = [kind for kind in SPEC_SETTINGS if self.settings.get(kind)]
        specs = {kind: list(map(stored_spec, self.settings[kind])) for kind in kinds}
        object.__setattr__(self, "settings", self.settings | specs)
        if "generator" not in self.extra_models:  # Format 1 lacks the key.
            object.__setattr__(self, "extra_models", self.extra_models | {"generator": []})

    @property
    def is_nondeterministic(self) -> bool:
        """Whether the model was seen to answer one input differently in another call."""
        return bool(self.model_traits.get("is_unsteady"))

    @property
    def has_partial_gradient(self) -> bool:
        """Whether the model's gradient was seen to leave out a part of the model."""
        return bool(self.layer_map and self.layer_map.get("partial_gradient"))

    @property
    def scores_jump(self) -> bool:
        """Whether the best score was seen to stay far ahead until the class changes."""
        return bool(self.layer_map and self.layer_map.get("scores_jump"))

    @property
    def input_kind(self) -> str:
        """Whether an input is an "image", a "table" (one row of it) or a "signal"."""
        return str(self.space["input"])

    def specs_by_name(self, kind: str) -> dict[str, str]:
        """Return the spec of each component of one kind: "mutator", "oracle" or "coverage".

        Removed mutators are among them.
        """
        parts = self.components
        present = [name for name, info in parts.mutators.items() if not info.is_removed]
        names = {"mutator": present, "oracle": parts.oracles, "coverage": parts.trackers}
        specs = dict(zip(names[kind], self.settings[kind], strict=True))
        if kind == "mutator":
            return {name: specs.get(name, info.spec) for name, info in parts.mutators.items()}
        return specs

    def with_mutators(self, mutators: Mapping[str, MutatorInfo], specs: Mapping[str, str]) -> Self:
        """Return the header with these mutators, those that search first. `specs` has them all."""
        infos = {
            name: replace(info, spec=stored_spec(specs[name]) if info.is_removed else "")
            for name, info in sorted(mutators.items(), key=lambda item: not item[1].searches)
        }
        present = [specs[name] for name, info in infos.items() if not info.is_removed]
        components = replace(self.components, mutators=infos)
        return replace(self, settings=self.settings | {"mutator": present}, components=components)

    def with_excluded(self, excluded: Mapping[str, list[int]]) -> Self:
        """Return the header in which the mutators of these names leave out these seeds."""
        mutators = self.components.mutators
        changed = {name: replace(mutators[name], excluded=ids) for name, ids in excluded.items()}
        return replace(self, components=replace(self.components, mutators=mutators | changed))

    def records(self) -> dict[str, Record]:
        """Return the header's record and its spare copy, by their keys."""
        return dict.fromkeys((HEADER, SPARE + HEADER), Record({"format": FORMAT} | by_key(self)))

    @classmethod
    def from_record(cls, record: Record) -> Self:
        header = from_json(cls, record.meta)
        space = {key: header.space[key] for key in ("shape", "input")}
        from_json(_RequiredItems, header.settings | header.extra_models | space)
        for kind in ("mutator", "oracle", "coverage"):
            expect(len(header.specs_by_name(kind)) >= len(header.settings[kind]))
        return header


@stored_dataclass(frozen=True)
class _RequiredItems:
    """The items that readers take from the header's untyped dicts. It only validates them."""

    radius: float = stored_as("radius")
    norm: str = stored_as("norm")
    rng: int = stored_as("rng")
    findings_per_seed: Count = stored_as("findings_per_seed")
    shape: list[Count] = stored_as("shape")
    input_kind: Literal["image", "table", "signal"] = stored_as("input")
    against: list[OtherModel] = stored_as("against")
    surrogate: list[OtherModel] = stored_as("surrogate")


class Change(NamedTuple):
    """One way in which a mutator or an oracle differs between two headers, in words."""

    #: Such as "the limits of the mutator 'lift'".
    what: str
    old: str
    new: str

    def __str__(self) -> str:
        return f"they differ in {self.what}: {self.old} against {self.new}"


def changes(old: Header, new: Header) -> Iterator[Change]:
    """Yield every change in the mutators and the oracles that both headers name."""
    yield from limit_changes(old, new)
    yield from claim_changes(old, new)
    yield from generator_changes(old, new)


def generator_changes(old: Header, new: Header) -> Iterator[Change]:
    """Yield a change if both headers have a generator, and the two give other outputs."""
    pairs = zip(old.extra_models["generator"], new.extra_models["generator"], strict=False)
    for before, after in pairs:
        if not same_outputs(before.sample, after.sample):
            yield Change("the outputs of --generator", before.name, after.name)


def limit_changes(old: Header, new: Header) -> Iterator[Change]:
    """Yield the changes in the mutators' limits, and in the options of mutators and oracles."""
    for name, before in old.components.mutators.items():
        after = new.components.mutators.get(name, before)
        if (before.region, before.limits) != (after.region, after.limits):
            yield Change(f"the limits of the mutator '{name}'", _limits(before), _limits(after))
        elif before.region != "ball":  # in the ball, no option changes what is claimed
            yield from _option_changes(old, new, "mutator", name)
    for name in old.components.oracles:
        yield from _option_changes(old, new, "oracle", name)


def claim_changes(old: Header, new: Header) -> Iterator[Change]:
    """Yield a change for each plugin oracle that words its claim differently in equal contexts."""
    for name in (name for name in old.components.oracles if name in new.components.oracles):
        if not (_claim_matches(old, new, name) and _claim_matches(new, old, name)):
            what = f"the claim of the oracle '{name}'"
            yield Change(what, _quoted_claim(old, name), _quoted_claim(new, name))


def context_of(header: Header) -> list[str]:
    """Return the header's regions and its models of --against, as `Declaration.context` has."""
    regions: list[str] = sorted({each.region for each in header.components.mutators.values()})
    return regions + [model.name for model in header.extra_models["against"]]


def _claim_matches(one: Header, other: Header, oracle: str) -> bool:
    """Return whether `other` has the oracle's claim as `one` has it. True if that is unknown."""
    ours, theirs = (header.components.declared.get(f"oracle/{oracle}") for header in (one, other))
    if ours is None and theirs is None:
        return _undeclared_claims_agree(one, other, oracle)
    if ours is None or ours.claim is None:
        return True
    if theirs is not None:
        return ours.context != theirs.context or ours.claim == theirs.claim
    # A header of format 1 has only the claims of all its oracles, joined in one text.
    is_among = f", and {ours.claim}, and " in f", and {other.components.claim}, and "
    return is_among or ours.context != context_of(other)


def _undeclared_claims_agree(one: Header, other: Header, oracle: str) -> bool:
    """Return whether two headers of format 1 have the same claims, in any order.

    They also count as agreeing if the oracle is built in, or if their contexts differ.
    """
    is_built_in = one.specs_by_name("oracle")[oracle].startswith("fuzzcore/")
    ours, theirs = (sorted(header.components.claim.split(", and ")) for header in (one, other))
    return ours == theirs or is_built_in or context_of(one) != context_of(other)


def _quoted_claim(header: Header, oracle: str) -> str:
    """Return the oracle's claim in quotes, or the claim of all oracles if it declared none."""
    declared = header.components.declared.get(f"oracle/{oracle}")
    return f'"{declared.claim if declared and declared.claim else header.components.claim}"'


def _option_changes(old: Header, new: Header, kind: str, name: str) -> Iterator[Change]:
    before, after = (header.components.declared.get(f"{kind}/{name}") for header in (old, new))
    if before is None or after is None:
        return
    for key in sorted(before.options.keys() & after.options.keys()):
        if before.options[key] != after.options[key]:
            what = f"the option '{key}' of the {kind} '{name}'"
            yield Change(what, str(before.options[key]), str(after.options[key]))


def _limits(mutator: MutatorInfo) -> str:
    limits = f'"{mutator.limits}"' if mutator.limits else "no stated limits"
    return f"{limits} {'in' if mutator.region == 'ball' else 'outside'} the ball"
