"""`harden`: from a corpus to a trained defence, its files, and an honest account of it."""

import copy
import math
import tempfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fuzzcore.campaign.flag_groups import HARDEN, MACHINE
from fuzzcore.campaign.loading import load_model
from fuzzcore.campaign.seeds import SeedLoader
from fuzzcore.campaign.settings import Settings, parse_for_command
from fuzzcore.corpus.schema.header import digest
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.errors import PLUGIN_ERRORS, InputError, RunError, describe, suggest
from fuzzcore.hardening.dataset import Splits, material_of, teaching
from fuzzcore.hardening.evaluate import BASELINES, Defence, fresh_campaigns, score
from fuzzcore.hardening.export import Deployed, Files, as_onnx, save_tensors, with_notes
from fuzzcore.hardening.swin import SIZES
from fuzzcore.hardening.training import Denoising, Finetuning, Training, TrainingObjective, Variants
from fuzzcore.inputs.seeds import Seeds, expand
from fuzzcore.registry.discovery import Registry
from fuzzcore.target.calls import WatchedCall
from fuzzcore.target.executor import Executor
from fuzzcore.target.outputs import join_answers
from fuzzcore.target.torch_state import eval_mode
from fuzzcore.triage.stored_findings import Replayer, another_model, open_replayer
from fuzzcore.util.files import atomic_write, writing_to
from fuzzcore.util.parsing import parse_count
from fuzzcore.util.result import Progress, Result, no_progress

_METHODS = ("denoise", "finetune")
#: The hardened model must lose fewer than this share of the seeds that the original loses.
_RESISTS_BELOW = 0.5
_MOST_CLEAN_LOSS = 0.02


@dataclass(frozen=True)
class Hardening(Result):
    """Each attribute is a key of the JSON output; docs/hardening.md describes them."""

    path: str
    weights: str
    method: str
    includes_model: bool
    steps: int
    seconds: float
    #: Each has the numbers of `clean` inputs and of `findings`.
    trained_on: dict[str, int]
    held_out: dict[str, int]
    #: accuracy, or mse.
    measure: str
    #: Each by defence: `before`, `after` and, for images, `jpeg` and `bit_depth`.
    clean: dict[str, float | None]
    findings: dict[str, float | None]
    campaign: dict[str, Any]
    warnings: list[str]


@dataclass(frozen=True)
class Plan:
    output: Path
    method: str = "denoise"
    denoiser: str | None = None
    clean: object = None
    steps: object = None

    def check(self) -> int | None:
        """Returns the steps."""
        for flag, known in (("method", _METHODS), ("denoiser", tuple(SIZES))):
            if (value := getattr(self, flag)) is not None and value not in known:
                raise InputError(f"--{flag} cannot be '{value}'.", suggest(value, known))
        if self.denoiser and self.method != "denoise":
            raise InputError("--denoiser has no effect with --method finetune.", "Leave it out.")
        try:
            if self.steps is None or (steps := parse_count(self.steps)) >= 1:
                return None if self.steps is None else steps
        except ValueError:
            pass
        raise InputError(f"--steps cannot be '{self.steps}'.", "Write a whole number from 1.")


def harden(
    corpus: Path, plan: Plan, flags: Mapping[str, Any], progress: Progress = no_progress
) -> Hardening:
    given, steps, is_denoising = (
        parse_for_command("harden", HARDEN, flags),
        plan.check(),
        plan.method == "denoise",
    )
    with snapshot(corpus) as records:
        contents = CorpusState.read(records)
        if contents.header.task.answer_kind == "other":
            raise InputError(
                f"harden has no loss for the task {contents.header.task.name}.",
                "Write the findings with `fuzzcore export`, and train on them with your own loss.",
            )
        if is_denoising and contents.header.input_kind != "image":
            raise InputError(
                "a denoiser is for images, and these seeds are none.", "Pass --method finetune."
            )
        entries = teaching(contents, only_additive=is_denoising)
        examples = [entry.example(records, contents.header) for entry in entries]
    makers = {e.mutator for e in entries if e.region == "transform" and not is_denoising}
    campaign_id = digest(contents.header.id)
    some_entries = entries[:: max(1, len(entries) // 64)]
    with open_replayer(contents, given, ("harden", corpus), some_entries, makers) as replayer:
        settings, code, target = (
            replayer.harness.settings,
            replayer.harness.models,
            replayer.harness.target,
        )
        task = replayer.harness.setup.task_plugin
        files = Files.at(plan.output, [code.target.file, settings.weights], campaign_id)
        if not replayer.is_same:
            raise another_model(contents.header)
        more = None if plan.clean is None else _clean(plan.clean, contents, settings, replayer)
        material = material_of(contents, replayer.harness.setup.seeds, entries, examples, more)
        lesson, hardened = _lesson(plan, material, replayer)
        defence = lesson.module if is_denoising else None
        whole = Deployed(hardened, defence)
        written = lesson.module if target.traits.black_box else whole
        some = material.held_out.clean.inputs(slice(3))
        _exported(written, some, code.registry)  # before the training, which takes long

        clean = zlib.crc32(material.training.clean.compact.cpu().numpy().data)
        job = digest(
            contents.header.id,
            contents.header.model_id,
            plan.method,
            plan.denoiser or "small",
            clean,
        )
        learnt = [(entry.key, entry.checksum) for entry in entries]
        labels = zlib.crc32(material.training.clean.labels.cpu().numpy().tobytes())
        training = Training(lesson, files.checkpoint, job, digest(learnt, labels))
        training.run(steps, given.get("time"), progress)
        data = with_notes(_exported(written, some, code.registry), campaign_id)
        Files.at(plan.output, [], campaign_id)  # again, since training takes long
        save_tensors(lesson.module.state_dict(), files.weights, campaign_id)
        with atomic_write(files.model) as file:
            file.write(data)

        progress("Measuring it on held-out seeds, part", 1, 2)
        sides = {"before": (target, nn.Identity()), "after": (hardened, defence or nn.Identity())}
        defences: dict[str, tuple[Executor, Defence]] = dict(sides)
        if replayer.harness.setup.space.kind == "image":
            defences |= {name: (target, own) for name, own in BASELINES.items()}
        scores = [
            {name: score(task, *pair, held) for name, pair in defences.items()}
            for held in material.held_out
        ]
        progress("Measuring it on held-out seeds, part", 2, 2)
        own = {key: getattr(settings, key) for key in MACHINE if key != "rate"}
        own |= {
            "black_box": target.traits.black_box,
            "threshold": None if target.traits.opaque else settings.threshold,
        }
        models = Deployed(target), whole
        campaign = fresh_campaigns(contents, code, material.held_seeds, models, own, [corpus])
    result = Hardening(
        path=str(files.model),
        weights=str(files.weights),
        method=plan.method,
        includes_model=written is whole,
        steps=training.steps,
        seconds=training.seconds,
        trained_on={name: len(own) for name, own in material.training._asdict().items()},
        held_out={name: len(own) for name, own in material.held_out._asdict().items()},
        measure=task.score_name,
        clean=scores[0],
        findings=scores[1],
        campaign=campaign,
        warnings=[],
    )
    return replace(result, warnings=_warnings(result))


def _clean(source: object, contents: CorpusState, settings: Settings, replayer: Replayer) -> Seeds:
    """Without labels of their own, they get the model's answers."""
    stored, space, task = (
        replayer.harness.setup.seeds,
        replayer.harness.setup.space,
        replayer.harness.setup.task_plugin,
    )
    reading = {"seeds": source, "max_seeds": None, "task": task.spec}
    model = replace(
        replayer.harness.models.target,
        classes=contents.class_names,
        features=getattr(space, "features", None),
    )
    more = SeedLoader(
        replayer.harness.models.registry, settings.model_copy(update=reading), model
    ).seeds()
    if (type(more.inputs.space), more.inputs.space.shape) != (type(space), space.shape):
        raise InputError(
            f"each input of --clean is {more.inputs.space}, but each seed is {space}.",
            "Save them in the same form as the seeds, or repeat the campaign's --size or --crop.",
        )
    inputs = torch.from_numpy(more.inputs.compact).to(stored.labels.device)
    compact = torch.cat([space.compact(expand(part)) for part in inputs.split(256)])
    if more.labels is None:
        answers = [replayer.harness.target.run(expand(part)) for part in compact.split(256)]
        return Seeds(compact, task.reference(join_answers(answers), None))
    labels = torch.from_numpy(more.labels).to(compact.device)
    if labels.shape[1:] != stored.labels.shape[1:] or (
        task.has_classes and labels.max() >= replayer.harness.setup.outputs
    ):
        raise InputError(
            "the labels of --clean do not fit the model's outputs.",
            "Label them as the seeds are, or pass --label none.",
        )
    return Seeds(compact, labels)


def _lesson(plan: Plan, material: Splits, replayer: Replayer) -> tuple[TrainingObjective, Executor]:
    """With the target that the hardened model ends in."""
    target = replayer.harness.target
    if plan.method == "denoise":
        guide = target if replayer.has_gradients() else None
        return Denoising(material, SIZES[plan.denoiser or "small"], guide), target
    if (
        target.traits.black_box
        or target.traits.gives_labels
        or not list(target.module.parameters())
    ):
        raise InputError(
            "the model shows no weights and scores, so it cannot be fine-tuned.",
            "Name it as a torch module or an ONNX file, or use --method denoise.",
        )
    replayer.harness.setup.require_gradients()
    twin = copy.copy(target)
    twin.module = copy.deepcopy(target.module)
    return Finetuning(material, twin, target, Variants(replayer, material.training.clean)), twin


def _exported(module: nn.Module, examples: Tensor, registry: Registry) -> bytes:
    """It is loaded as `run` would load it, and tried on another batch size."""
    data, batch = as_onnx(module, examples[[0, -1, 0]]), examples[[-1, 0]]
    hint = "Pass --black-box for a denoiser alone, or export the model and fuzz that file."
    with writing_to("a temporary file"), tempfile.TemporaryDirectory() as folder, torch.no_grad():
        (path := Path(folder, "hardened.onnx")).write_bytes(data)
        try:
            loaded = load_model(registry, path, None).module
            with eval_mode(loaded, examples.device), WatchedCall("the model", is_loading=True):
                ours, theirs = (torch.as_tensor(m(batch)).cpu().float() for m in (module, loaded))
        except PLUGIN_ERRORS as error:
            raise RunError(
                f"the model does not run once it is written as ONNX. {describe(error)}", hint
            ) from error
    tolerance = 1e-3 * float(ours.nan_to_num(0, 0, 0).abs().max())
    if ours.shape != theirs.shape or not ours.allclose(theirs, 1e-3, tolerance):
        raise RunError(
            "the model answers otherwise once it is written as ONNX, so it was not written.", hint
        )
    return data


def _warnings(result: Hardening) -> list[str]:
    warnings, campaign, sign = [], result.campaign, 1 if result.measure == "accuracy" else -1
    clean, found = (
        {k: -math.inf if v is None else sign * v for k, v in own.items()}  # None stands for NaN
        for own in (result.clean, result.findings)
    )
    before, after = campaign["broken_before"], campaign["broken_after"]
    if after and after >= _RESISTS_BELOW * before:
        warnings.append(
            f"It does not stop a search that is aimed at it: a fresh campaign broke {after:,} of "
            f"{campaign['seeds']:,} seeds, and {before:,} on the original model."
        )
    if None in (result.clean["after"], result.findings["after"]):
        warnings.append("It returns NaN or infinity for some held-out inputs. Do not use it.")
    if clean["before"] - clean["after"] > _MOST_CLEAN_LOSS * (
        1 if sign > 0 else -5 * clean["before"]
    ):
        warnings.append("It is worse on clean inputs. More of them, with --clean, may mend that.")
    if found["after"] < max(found.values()):
        best = max(found, key=lambda name: found[name])
        rival = "the original model" if best == "before" else f"plain {best.replace('_', ' ')}"
        warnings.append(f"On held-out findings, {rival} does better. Longer training may help.")
    return warnings
