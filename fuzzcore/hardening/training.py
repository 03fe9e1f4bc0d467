"""What `harden` trains, and the loop that trains it.

There is one objective for each --method. `Denoising` trains a new network to turn findings back
into their seeds. `Finetuning` trains a copy of the model to give findings their right answers.

`Training` minimises an objective's loss with Adam, a short warm-up and a cosine decay. It saves
checkpoints and resumes from them. A checkpoint is a safetensors file. It holds the random
generator's state, each parameter with its optimiser state, and JSON notes that say which training
it belongs to and how far that has come.
"""

import copy
import json
import math
import time
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from fuzzcore.campaign.build import generator
from fuzzcore.engine.evaluator import Evaluator
from fuzzcore.engine.mutation import ModelAccess, constrain
from fuzzcore.engine.queue import seed_parents
from fuzzcore.errors import InputError, Interrupted, RunError, Unavailable, log
from fuzzcore.hardening.dataset import Examples, Split
from fuzzcore.hardening.export import Deployed, save_tensors, tensor_notes
from fuzzcore.hardening.swin import Denoiser, DenoiserSize
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.target.calls import WatchedCall
from fuzzcore.target.process import deferred_signals
from fuzzcore.triage.stored_findings import Replayer
from fuzzcore.util.result import Progress

#: The share of a denoiser's images that stay clean, so that it learns to leave clean images alone.
_CLEAN_SHARE = 0.15
#: In a denoiser's loss, the weight of the model's logits beside that of the pixels.
_LOGIT_WEIGHT = 0.05
#: The higher this is, the nearer the weights with which `permix` blends two noises lie to 0 and 1.
_MIX_SHARPNESS = 4


class Denoising:
    """Trains a denoiser to restore clean images. The model itself does not change.

    The loss compares pixels. If the model has gradients, the second half of the training also
    compares the model's logits for the restored and the clean images.
    """

    def __init__(self, replayer: Replayer, data: Split, size: DenoiserSize) -> None:
        self._data, self._size, self.default_steps = data, size, size.steps
        self._target, self._has_gradients = replayer.harness.target, replayer.has_gradients()
        self._seeds = seeds = replayer.harness.setup.seeds
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            #: The network that is trained.
            self.module = Denoiser(seeds.compact.shape[1], size).to(seeds.compact.device)
        self.hardened = Deployed(self._target, self.module)

    def peak_rate(self, parameter: Tensor) -> float:
        """Return the highest learning rate for a parameter."""
        return self._size.rate

    def loss(self, rng: torch.Generator, share_done: float) -> Tensor:
        """Return the loss of a new batch, when this share of the training is done."""
        size = self._size
        if not self._has_gradients or share_done < 0.5:
            images, noisy = self._draw_pairs(size.batch, size.crop, rng)
            return _charbonnier(self.module.unclipped(noisy), images)
        # The model needs whole images, so take as many as have the pixels of a batch of crops.
        height, width = self._seeds.compact.shape[2:]
        count = max(4, size.batch * size.crop**2 // (height * width))
        images, noisy = self._draw_pairs(count, max(height, width), rng)
        restored, clean_logits = self.module.unclipped(noisy), self._target.run(images).logits
        drift = (self._target.logits(restored) - clean_logits).abs().mean() / self._logit_scale
        return _charbonnier(restored, images) + _LOGIT_WEIGHT * drift

    @cached_property
    def _logit_scale(self) -> Tensor:
        """The standard deviation of the model's logits for some clean inputs."""
        return self._target.run(self._data.clean.inputs(slice(64))).logits.std() + 1e-12

    def _draw_pairs(self, count: int, side: int, rng: torch.Generator) -> tuple[Tensor, ...]:
        """Return `count` clean crops and their noisy versions, with sides of at most `side`.

        Half are seeds with their findings. The other half are clean images plus a blend of two
        findings' noise, except for a few that stay clean.
        """
        clean, findings = self._data
        mixed = count - count // 2

        def seeds_and_findings(count: int) -> tuple[Tensor, ...]:
            rows = findings.draw(count, rng)
            pairs = self._seeds.inputs(findings.origins[rows]), findings.inputs(rows)
            return _random_crops(torch.cat(pairs, 1), side, rng).chunk(2, 1)

        images = _random_crops(clean.inputs(clean.draw(mixed, rng)), side, rng)
        two_draws = seeds_and_findings(mixed), seeds_and_findings(mixed)
        one, other = (example - seed for seed, example in two_draws)
        # As in MixUp, most weights lie near 0 or 1. An even mix is fainter than its parts.
        weights = (torch.rand(mixed, generator=rng).logit() * _MIX_SHARPNESS).sigmoid()
        noisy = permix(images, one, other, weights.to(images.device))
        unchanged = max(1, round(_CLEAN_SHARE * count))
        noisy[:unchanged] = images[:unchanged]
        seeds, examples = seeds_and_findings(count // 2)
        both = torch.cat([images, seeds, noisy, examples])
        is_mirrored = torch.rand((), generator=rng) < 0.5
        return (both.flip(3) if is_mirrored else both).chunk(2)


def permix(clean: Tensor, one: Tensor, other: Tensor, weights: Tensor) -> Tensor:
    """Add a mix of two perturbations to images, as in TAEFuzz's equation 16.

    `weights` is `[rows]`, and gives the share of `one`.
    """
    return (clean + other.lerp(one, weights.view(-1, 1, 1, 1))).clamp_(0, 1)


def _charbonnier(images: Tensor, clean: Tensor) -> Tensor:
    """Return the Charbonnier loss, which is the mean absolute error with a smooth minimum."""
    return ((images - clean).square() + 1e-6).sqrt().mean()


def _random_crops(images: Tensor, max_side: int, rng: torch.Generator) -> Tensor:
    """Crop each of `[rows, channels, height, width]` images at a random place."""
    for axis in (2, 3):
        side = min(max_side, images.shape[axis])
        starts = torch.randint(images.shape[axis] - side + 1, (len(images),), generator=rng)
        windows = images.unfold(axis, side, 1).movedim(axis, 1)
        images = windows[torch.arange(len(images)), starts].movedim(-1, axis)
    return images


#: A step of fine-tuning has up to this many transformed inputs, half as many clean inputs, and a
#: quarter as many findings.
_FINETUNING_ROWS = 64
#: The number of transformations that are applied one after another. A model that is trained a
#: little beyond a transformation's range is more robust within that range.
_CHAIN_LENGTH = 3
#: The peak learning rate, as a share of each weight tensor's root mean square, so that it suits a
#: model of any scale.
_RELATIVE_RATE = 1e-2
#: The softmax temperature of the distillation loss, and the weight of that loss.
_TEMPERATURE, _DISTILLATION_WEIGHT = 8.0, 4.0


class Finetuning:
    """Trains a copy of the model on findings and on clean inputs.

    A campaign keeps too few findings for each seed to learn a transformation from. So the findings'
    transformations are also applied to clean inputs. A distillation loss keeps the copy's answers
    close to those that the original gives for clean inputs.
    """

    default_steps = 1500

    def __init__(self, replayer: Replayer, data: Split) -> None:
        self._setup, self._original = replayer.harness.setup, replayer.harness.target
        traits, module = self._original.traits, self._original.module
        if traits.black_box or traits.gives_labels or not list(module.parameters()):
            raise InputError(
                "the model shows no weights and scores, so it cannot be fine-tuned.",
                "Name it as a torch module or an ONNX file, or use --method denoise.",
            )
        try:
            self._setup.require_gradients()
        except Unavailable as error:
            cause = f"fine-tuning cannot work: {error.cause}"
            raise InputError(cause, "Use --method denoise.") from None
        self._copy = copy.copy(self._original)
        #: The network that is trained.
        self.module = self._copy.module = copy.deepcopy(module)
        self._copy.reference = None
        self.hardened = Deployed(self._copy)
        self._mutators = [each for each in replayer.mutators.values() if not each.component.queries]
        self._clean, self._findings = data
        # Findings are drawn so that every seed has the same weight, however many findings it has.
        seed_ids = self._findings.origins
        self._finding_weights = (1 / seed_ids.bincount()[seed_ids]).cpu()
        finite_scores = self._setup.seeds.scores.float().nan_to_num(0, 0, 0)
        self._output_scales = finite_scores.std(0).clamp(min=1e-12)

    def peak_rate(self, parameter: Tensor) -> float:
        """Return the highest learning rate for a parameter."""
        return _RELATIVE_RATE * float(parameter.detach().square().mean().sqrt())

    def loss(self, rng: torch.Generator, share_done: float) -> Tensor:
        """Return the loss of a new batch. `share_done` is ignored."""
        clean_rows = self._clean.draw(_FINETUNING_ROWS // 2, rng)
        finding_rows = self._finding_weights.multinomial(_FINETUNING_ROWS // 4, True, generator=rng)
        transformed = self._draw_transformed(rng)
        parts = self._clean.take(clean_rows), transformed, self._findings.take(finding_rows)
        labels = torch.cat([part.labels for part in parts])
        logits = self._copy.logits(torch.cat([part.inputs() for part in parts]))
        task_loss = self._task_losses(logits, labels).mean()
        # The original's answer for a clean input says more than the label does. It is also the
        # answer to learn for a transformed input, unless the transformation has changed the label.
        origins = self._clean.take(torch.cat([clean_rows, transformed.origins]))
        keeps_label = (labels[: len(origins)] == origins.labels).view(len(origins), -1).all(1)
        original_logits = self._original.run(origins.inputs()).logits
        drifts = self._distillation_losses(logits[: len(origins)], original_logits)
        return task_loss + _DISTILLATION_WEIGHT * (drifts * keeps_label).mean()

    def _draw_transformed(self, rng: torch.Generator) -> Examples:
        """Transform random clean inputs, and return the `_FINETUNING_ROWS` with the highest loss.

        The result is empty if there is no transformation to apply.
        """
        rows = self._clean.draw(2 * _FINETUNING_ROWS if self._mutators else 0, rng)
        examples = Examples(self._clean.compact[rows], self._clean.labels[rows], rows)
        for _ in range(_CHAIN_LENGTH):
            if len(examples):
                examples = self._transform(examples, int(torch.randint(2**31, (), generator=rng)))
        if len(examples) <= _FINETUNING_ROWS:
            return examples
        losses = self._task_losses(self._copy.run(examples.inputs()).logits, examples.labels)
        return examples.take(losses.topk(_FINETUNING_ROWS).indices)

    @torch.no_grad()
    def _transform(self, examples: Examples, random_seed: int) -> Examples:
        """Return the examples changed by one random mutator, except those beyond its limits."""
        mutator = self._mutators[random_seed % len(self._mutators)]
        compact = self._setup.space.compact(examples.inputs())
        # The labels stand in for the seeds' scores, which a transformation does not read.
        setup = replace(self._setup, seeds=Seeds(compact, examples.labels, examples.labels))
        ids = torch.arange(len(examples), device=setup.device)
        rng = generator(setup.device, random_seed)
        step = ModelAccess(Evaluator(setup, self._original, ())).make_step(rng, lambda: None)
        parents = seed_parents(setup, ids, mutator.component.note_size)
        mutants, rows, notes, *_ = mutator.mutate(parents, step)
        samples = constrain(setup, seed_parents(setup, rows), mutants, notes, "transform")
        samples = mutator.admitted(samples)
        return Examples(samples.inputs, samples.labels, examples.origins[samples.seed_ids])

    def _task_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return `[rows]`: the cross-entropy for classes, or else the scaled squared error."""
        if self._setup.task_plugin.has_classes:
            return functional.cross_entropy(logits, labels, reduction="none")
        return ((logits - labels) / self._output_scales).square().mean(1)

    def _distillation_losses(self, logits: Tensor, original: Tensor) -> Tensor:
        """Return `[rows]`: how far the copy's logits lie from the original's."""
        if not self._setup.task_plugin.has_classes:
            return self._task_losses(logits, original)
        logits, original = ((each / _TEMPERATURE).log_softmax(1) for each in (logits, original))
        return functional.kl_div(logits, original, reduction="none", log_target=True).sum(1)


_CHECKPOINT_SECONDS, _WARM_UP_STEPS = 20, 30


@dataclass
class Training:
    """One training, which may be spread over several runs of `harden`."""

    objective: Denoising | Finetuning
    checkpoint: Path
    #: Identifies the campaign, the method and the clean inputs. A checkpoint with another digest
    #: belongs to another training, and is refused.
    setup_digest: str
    #: Identifies the findings and the labels, which change as the campaign goes on. A checkpoint
    #: with another digest keeps its weights, but training starts again from step 0.
    data_digest: str
    #: The totals so far, over all runs.
    steps: int = 0
    seconds: float = 0.0

    def run(self, max_steps: int | None, max_seconds: float | None, progress: Progress) -> None:
        """Train until `max_steps` or `max_seconds`, counting the runs that a checkpoint holds.

        Without either limit, train for the objective's default steps. The learning rate falls to 0
        as the nearer limit is reached. At a signal, this saves a checkpoint and raises
        `Interrupted`.
        """
        if not max_steps and not max_seconds:
            max_steps = self.objective.default_steps
        # The module stays in eval mode, so batch-norm keeps the statistics of the model's training.
        parameters: list[Tensor] = [
            parameter.requires_grad_()
            for parameter in self.objective.module.parameters()
            if parameter.is_floating_point()
        ]
        with torch.enable_grad(), deferred_signals() as signals:
            groups = [{"params": [p], "peak": self.objective.peak_rate(p)} for p in parameters]
            optimiser, rng = torch.optim.Adam(groups), torch.Generator().manual_seed(0)
            self._restore(parameters, optimiser, rng)
            started = last_saved = time.monotonic()
            earlier_seconds = self.seconds
            while not signals:
                self.seconds = earlier_seconds + time.monotonic() - started
                share_done = max(
                    self.steps / (max_steps or math.inf), self.seconds / (max_seconds or math.inf)
                )
                if share_done >= 1:
                    break
                loss = self._step(parameters, optimiser, rng, share_done)
                progress(f"Training, at a loss of {loss:.3g}, percent", int(100 * share_done), 100)
                if time.monotonic() - last_saved > _CHECKPOINT_SECONDS:
                    self._save(parameters, optimiser, rng)
                    last_saved = time.monotonic()
            self._save(parameters, optimiser, rng)
        self.objective.module.requires_grad_(False).zero_grad()
        if signals:
            raise Interrupted(signals[0], None)

    def _step(
        self,
        parameters: list[Tensor],
        optimiser: torch.optim.Adam,
        rng: torch.Generator,
        share_done: float,
    ) -> float:
        """Train on one batch, and return its loss."""
        warm_up = min(1, (self.steps + 1) / _WARM_UP_STEPS)
        factor = warm_up * (1 + math.cos(math.pi * share_done)) / 2
        for group in optimiser.param_groups:
            group["lr"] = factor * group["peak"]
        optimiser.zero_grad()
        with WatchedCall("the model"):
            loss = self.objective.loss(rng, share_done)
            loss.backward()
        if not nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
            raise RunError(
                f"training gave NaN or infinity at step {self.steps:,}.",
                "The last checkpoint is kept. Check that the model is finite on the clean inputs.",
            )
        optimiser.step()
        self.steps += 1
        return loss.item()

    def _save(
        self, parameters: list[Tensor], optimiser: torch.optim.Adam, rng: torch.Generator
    ) -> None:
        """Write the checkpoint. Parameter n is stored as "n/value", beside its optimiser state."""
        tensors: dict[str, Tensor] = {"rng": rng.get_state()}
        for number, parameter in enumerate(parameters):
            state = {"value": parameter, **optimiser.state.get(parameter, {})}
            tensors |= {f"{number}/{name}": tensor for name, tensor in state.items()}
        notes = {
            "task": self.setup_digest,
            "material": self.data_digest,
            "steps": self.steps,
            "seconds": self.seconds,
        }
        self._read_notes()  # This raises if another training has since begun with the same -o.
        save_tensors(tensors, self.checkpoint, json.dumps(notes))

    def _read_notes(self) -> dict[str, Any] | None:
        """Return the checkpoint's notes, if there is one. Raise if it is another training's."""
        if not self.checkpoint.exists():
            return None
        notes = dict(json.loads(tensor_notes(self.checkpoint) or "{}"))
        if notes.get("task") != self.setup_digest:
            raise InputError(
                f"{self.checkpoint} is from training on another corpus, method or --clean.",
                "Pass another -o, or delete it to start anew.",
            )
        return notes

    def _restore(
        self, parameters: list[Tensor], optimiser: torch.optim.Adam, rng: torch.Generator
    ) -> None:
        """Load the checkpoint, if there is one, into the parameters, the optimiser and `rng`.

        `steps` and `seconds` are restored too, unless the findings or the labels have changed.
        """
        if (notes := self._read_notes()) is None:
            return
        tensors = safetensors.torch.load_file(self.checkpoint)
        rng.set_state(tensors.pop("rng"))
        for key, tensor in tensors.items():
            number, _, name = key.partition("/")
            parameter = parameters[int(number)]
            if name == "value":
                parameter.data.copy_(tensor)
            elif name == "step":
                optimiser.state[parameter][name] = tensor
            else:  # Adam's averages need their parameter's device and memory layout.
                optimiser.state[parameter][name] = torch.empty_like(parameter).copy_(tensor)
        if notes.get("material") == self.data_digest:
            self.steps, self.seconds = notes["steps"], notes["seconds"]
            log.info(f"going on from step {self.steps:,} in {self.checkpoint}.")
        else:
            log.info(
                f"the findings have changed, so training starts again from step 0, "
                f"with the weights in {self.checkpoint}."
            )
