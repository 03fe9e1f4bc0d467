"""`fuzzcore harden`: training a defence on a corpus's findings, and measuring what it achieves.

The steps, with the modules that do them:

1. Choose the findings, add clean inputs, and hold out a fifth of both (`dataset`).
2. Train a denoiser that goes in front of the model, or fine-tune a copy of the model (`training`).
3. Write the result as an ONNX file, and the trained weights beside it (`export`).
4. Score the result on the held-out data, and fuzz it anew (`evaluate`).
5. Warn of each way in which the result falls short.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from fuzzcore.corpus.schema.findings import FindingRecord
from fuzzcore.corpus.schema.header import Header, digest
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore.errors import FuzzcoreError, InputError, suggest
from fuzzcore.hardening.dataset import Examples, make_splits, trainable_findings
from fuzzcore.hardening.evaluate import fresh_campaigns, held_out_scores
from fuzzcore.hardening.export import OutputFiles, save_tensors, to_onnx
from fuzzcore.hardening.swin import SIZES
from fuzzcore.hardening.training import Denoising, Finetuning, Training
from fuzzcore.settings.parsing import parse_for_command
from fuzzcore.target.checkpoint import split_place
from fuzzcore.triage.stored_findings import open_replayer
from fuzzcore.util.files import atomic_write
from fuzzcore.util.parsing import positive_count
from fuzzcore.util.result import Progress, Result, no_progress

#: There is a warning unless a fresh campaign breaks fewer seeds on the hardened model than this
#: share of those that it breaks on the original.
_MAX_BROKEN_RATIO = 0.5
#: There is a warning if, on clean inputs, the accuracy falls by more than the first value, or the
#: error grows by more than the second as a share.
_MAX_ACCURACY_LOSS, _MAX_ERROR_GROWTH = 0.02, 0.1


@dataclass(frozen=True)
class Hardening(Result):
    """The result of `harden`. Each attribute is a key of the JSON output."""

    #: The ONNX file.
    path: str
    #: The safetensors file with the trained weights.
    weights: str
    #: "denoise" or "finetune".
    method: str
    #: False if the ONNX file holds only a denoiser, as it does for a black box.
    includes_model: bool
    #: The number of training steps, including those before a checkpoint that was resumed.
    steps: int
    #: The time that those steps took.
    seconds: float
    #: The numbers of `clean` inputs and of `findings` that were trained on.
    trained_on: dict[str, int]
    #: The numbers of `clean` inputs and of `findings` that were held out.
    held_out: dict[str, int]
    #: The name of the score in `clean` and `findings`: "accuracy" or "mse".
    measure: str
    #: The score on the held-out clean inputs, `before` and `after` hardening. For images, it is
    #: also given for the defences `jpeg` and `bit_depth`. A score that is not finite is None.
    clean: dict[str, float | None]
    #: The same scores on the held-out findings.
    findings: dict[str, float | None]
    #: A fresh campaign on each model: its `seeds` and `queries`, and the seeds that were
    #: `broken_before` and `broken_after` hardening.
    campaign: dict[str, Any]
    #: A sentence for each way in which the result falls short.
    warnings: list[str]


@dataclass(frozen=True)
class HardeningOptions:
    """The options that only `harden` takes, as the user gave them."""

    output: Path
    method: str = "denoise"
    denoiser: str | None = None
    clean: object = None
    steps: object = None

    def __post_init__(self) -> None:
        for flag, choices in (("method", ("denoise", "finetune")), ("denoiser", tuple(SIZES))):
            if (value := getattr(self, flag)) is not None and value not in choices:
                raise InputError(f"--{flag} cannot be '{value}'.", suggest(value, choices))
        if self.denoiser and self.method != "denoise":
            raise InputError("--denoiser has no effect with --method finetune.", "Leave it out.")


def harden(
    corpus: Path, plan: HardeningOptions, flags: Mapping[str, Any], progress: Progress = no_progress
) -> Hardening:
    """Train a defence on a corpus's findings, write its files, and measure it."""
    overrides = parse_for_command("harden", flags)
    max_steps = None if plan.steps is None else positive_count("steps", str(plan.steps))
    is_denoising = plan.method == "denoise"
    with snapshot(corpus) as records:
        contents = CorpusState.read(records)
        _require_supported(contents.header, is_denoising)
        findings = trainable_findings(contents, only_additive=is_denoising)
        examples = [finding.example(records, contents.header) for finding in findings]
    # Fine-tuning applies the findings' transformations to clean inputs, so it needs their mutators.
    mutators = {
        each.mutator for each in findings if each.region == "transform" and not is_denoising
    }
    # The seeds of a few findings are enough to tell whether this is the corpus's model.
    sample = findings[:: max(1, len(findings) // 64)]
    with open_replayer(contents, overrides, ("harden", corpus), sample, mutators) as replayer:
        harness, campaign_id = replayer.harness, digest(contents.header.id)
        if harness.target.reference and harness.target.reference.difference:
            harness.target.drop_conversion()  # It must not be written as the user's model.
        weights = harness.settings.weights
        originals = harness.models.target.file, split_place(weights)[0] if weights else None
        files = OutputFiles.claim(plan.output, originals, campaign_id)
        splits = make_splits(harness, contents, findings, examples, plan.clean)
        objective = (
            Denoising(replayer, splits.training, SIZES[plan.denoiser or "small"])
            if is_denoising
            else Finetuning(replayer, splits.training)
        )

        def export() -> bytes:
            """Return the ONNX file. A black box cannot be exported, so only its denoiser is."""
            module = objective.module if harness.target.traits.black_box else objective.hardened
            inputs = splits.held_out.clean.inputs(slice(3))
            write = partial(to_onnx, module, inputs, campaign_id, harness.models.registry)
            try:
                return write()
            except FuzzcoreError:
                if not harness.target.reference:
                    raise
                return write(takes_one_row=True)  # The original file has its batch size built in.

        export()  # If the model cannot be exported, say so before the long training.
        digests = _checkpoint_digests(contents.header, plan, findings, splits.training.clean)
        training = Training(objective, files.checkpoint, *digests)
        training.run(max_steps, overrides.get("time"), progress)
        _write_files(files, export(), objective, campaign_id)

        progress("Measuring it on held-out seeds, part", 1, 2)
        clean_scores, finding_scores = (
            held_out_scores(harness, objective.hardened, part) for part in splits.held_out
        )
        progress("Measuring it on held-out seeds, part", 2, 2)
        result = Hardening(
            path=str(files.model),
            weights=str(files.weights),
            method=plan.method,
            includes_model=not harness.target.traits.black_box,
            steps=training.steps,
            seconds=training.seconds,
            trained_on={kind: len(part) for kind, part in splits.training._asdict().items()},
            held_out={kind: len(part) for kind, part in splits.held_out._asdict().items()},
            measure=harness.setup.task_plugin.score_name,
            clean=clean_scores,
            findings=finding_scores,
            campaign=fresh_campaigns(
                harness, objective.hardened, contents, corpus, splits.held_out_seeds
            ),
            warnings=[],
        )
    return replace(result, warnings=_warnings(result, contents.header.task.has_classes))


def _require_supported(header: Header, is_denoising: bool) -> None:
    """Raise unless the task has classes or values and, for a denoiser, the inputs are images."""
    if header.task.answer_kind == "other":
        raise InputError(
            f"harden has no loss for the task {header.task.name}.",
            "Write the findings with `fuzzcore export`, and train on them with your own loss.",
        )
    if is_denoising and header.input_kind != "image":
        raise InputError(
            "a denoiser is for images, and these seeds are none.", "Pass --method finetune."
        )


def _checkpoint_digests(
    header: Header, plan: HardeningOptions, findings: Sequence[FindingRecord], clean: Examples
) -> tuple[str, str]:
    """Return the two digests that tell whether a checkpoint belongs to this training.

    The first covers the campaign, the model, the method and the clean inputs. The second covers the
    findings and the clean inputs' labels. See `Training.setup_digest` and `Training.data_digest`.
    """
    inputs, labels = (
        zlib.crc32(tensor.cpu().numpy().tobytes()) for tensor in (clean.compact, clean.labels)
    )
    return (
        digest(header.id, header.model_id, plan.method, plan.denoiser or "small", inputs),
        digest([(finding.stored_key, finding.checksum) for finding in findings], labels),
    )


def _write_files(
    files: OutputFiles, onnx_data: bytes, objective: Denoising | Finetuning, campaign_id: str
) -> None:
    """Write the trained weights and the ONNX file."""
    OutputFiles.claim(files.model, [], campaign_id)  # A file may have appeared during training.
    save_tensors(objective.module.state_dict(), files.weights, campaign_id)
    with atomic_write(files.model) as file:
        file.write(onnx_data)


def _warnings(result: Hardening, is_accuracy: bool) -> list[str]:
    """Return a sentence for each way in which the hardened model falls short."""
    warnings = []

    def quality(score: float | None) -> float:
        """Return a number that is higher for a better score, and lowest for NaN."""
        if score is None:
            return -math.inf
        return score if is_accuracy else -score

    before, after = result.campaign["broken_before"], result.campaign["broken_after"]
    if after and after >= _MAX_BROKEN_RATIO * before:
        warnings.append(
            f"It does not stop a search that is aimed at it: a fresh campaign broke {after:,} of "
            f"{result.campaign['seeds']:,} seeds, and {before:,} on the original model."
        )
    if None in (result.clean["after"], result.findings["after"]):
        warnings.append("It returns NaN or infinity for some held-out inputs. Do not use it.")
    original = quality(result.clean["before"])
    allowed_loss = _MAX_ACCURACY_LOSS if is_accuracy else _MAX_ERROR_GROWTH * abs(original)
    if original - quality(result.clean["after"]) > allowed_loss:
        warnings.append("It is worse on clean inputs. More of them, with --clean, may fix that.")
    best = max(result.findings, key=lambda defence: quality(result.findings[defence]))
    if quality(result.findings["after"]) < quality(result.findings[best]):
        name = "the original model" if best == "before" else f"plain {best.replace('_', ' ')}"
        warnings.append(f"On held-out findings, {name} does better. Longer training may help.")
    return warnings
