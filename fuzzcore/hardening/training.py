"""The transformations that made the findings, spread over the clean inputs.

The training loop of `harden`, which saves checkpoints and resumes from them.

It minimises a loss from `objectives` with Adam, a short warm-up and a cosine decay. A checkpoint is
a safetensors file. It holds the random generator's state, each parameter with its optimiser state,
and JSON notes that say which training it belongs to and how far that has come.
"""

import json
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from fuzzcore.campaign.build import generator
from fuzzcore.engine.mutation import ModelAccess, constrain
from fuzzcore.engine.queue import seed_parents
from fuzzcore.errors import InputError, Interrupted, RunError, log
from fuzzcore.hardening.dataset import Examples, Splits
from fuzzcore.hardening.export import notes_of, save_tensors
from fuzzcore.hardening.swin import Denoiser, DenoiserSize
from fuzzcore.inputs.seeds import Seeds
from fuzzcore.target.calls import WatchedCall
from fuzzcore.target.executor import Executor
from fuzzcore.target.process import deferred_signals
from fuzzcore.triage.stored_findings import Replayer
from fuzzcore.util.result import Progress

#: So many in a row: what is trained a little beyond a range holds better within it.
_DEPTH = 3


class Drawn(NamedTuple):
    inputs: Tensor
    #: The right answers, and the clean inputs' rows.
    labels: Tensor
    rows: Tensor


class Variants:
    """A campaign keeps few findings for each seed: too few to learn a transformation from."""

    def __init__(self, replayer: Replayer, clean: Examples) -> None:
        self._mutators = [each for each in replayer.mutators.values() if not each.component.queries]
        self._harness, self._clean = replayer.harness, clean

    def draw(self, count: int, rng: torch.Generator) -> Drawn:
        rows = self._clean.draw(count * bool(self._mutators), rng)
        drawn = Drawn(self._clean.inputs(rows), self._clean.labels[rows], rows)
        for _ in range(_DEPTH):
            if len(drawn.rows):
                drawn = self._changed(drawn, int(torch.randint(2**31, (), generator=rng)))
        return drawn

    @torch.no_grad()
    def _changed(self, drawn: Drawn, chance: int) -> Drawn:
        setup, target = self._harness.setup, self._harness.target
        mutator = self._mutators[chance % len(self._mutators)]
        seeds = Seeds(setup.space.compact(drawn.inputs), drawn.labels, drawn.labels)
        ids = torch.arange(len(seeds), device=setup.device)
        setup = replace(setup, seeds=seeds)
        step = ModelAccess(setup, target).make_step(generator(setup.device, chance), lambda: None)
        mutants, rows, notes = mutator.mutate(
            seed_parents(setup, ids, mutator.component.note_size), step
        )
        samples = constrain(setup, seed_parents(setup, rows), mutants, notes, "transform")
        samples = mutator.admitted(samples)
        return Drawn(samples.inputs, samples.labels, drawn.rows[samples.seed_ids])


#: The share of a denoiser's images that stay clean, so that it learns to leave those alone.
_CLEAN_SHARE = 0.15
#: The weight of the model's answers beside the pixels, and how far mixes keep from the middle.
_GUIDANCE, _SHARPNESS = 0.05, 4
_FINETUNING_ROWS, _FINETUNING_STEPS = 64, 1500
#: A step moves a weight by this share of its tensor's usual size, whatever the model's scale.
_RELATIVE_RATE = 1e-2
#: For the pull towards the original's answers: how far they are softened, and its weight.
_TEMPERATURE, _PULL = 8.0, 4.0


class TrainingObjective(ABC):
    #: What learns.
    module: nn.Module
    steps: int

    @abstractmethod
    def rate(self, parameter: Tensor) -> float:
        """The learning rate at its peak."""

    @abstractmethod
    def loss(self, rng: torch.Generator, share: float) -> Tensor:
        """Of a new batch, when this share of the training is done."""


def permix(clean: Tensor, one: Tensor, other: Tensor, weights: Tensor) -> Tensor:
    """TAEFuzz's equation 16, for two perturbations and `[rows]` weights."""
    return (clean + other.lerp(one, weights.view(-1, 1, 1, 1))).clamp_(0, 1)


class Denoising(TrainingObjective):
    module: Denoiser

    def __init__(self, material: Splits, size: DenoiserSize, guide: Executor | None) -> None:
        """With a `guide`, the second half of the training also restores its answers."""
        self._guide = guide
        self._material, self._size, self.steps = material, size, size.steps
        seeds = material.seeds.compact
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.module = Denoiser(seeds.shape[1], size).to(seeds.device)

    def rate(self, parameter: Tensor) -> float:
        return self._size.rate

    def loss(self, rng: torch.Generator, share: float) -> Tensor:
        findings, size = self._material.training.findings, self._size
        if self._guide is None or share < 0.5:
            images, noisy = self._pairs(size.batch, size.crop, rng)
            return _charbonnier(self.module.unclipped(noisy), images)
        height, width = findings.compact.shape[2:]
        count = max(4, size.batch * size.crop**2 // (height * width))
        images, noisy = self._pairs(count, max(height, width), rng)
        restored, before = self.module.unclipped(noisy), self._guide.run(images).logits
        drift = (self._guide.logits(restored) - before).abs().mean() / self._spread
        return _charbonnier(restored, images) + _GUIDANCE * drift

    @cached_property
    def _spread(self) -> Tensor:
        assert self._guide
        return self._guide.run(self._material.training.clean.inputs(slice(64))).logits.std() + 1e-12

    def _pairs(self, count: int, side: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Clean crops, and their noisy forms: findings, PerMix's, and a few left clean."""
        clean, findings = self._material.training
        mixed = count - count // 2

        def found(count: int) -> tuple[Tensor, ...]:
            rows = findings.draw(count, rng)
            pairs = self._material.seeds.inputs(findings.seed_ids[rows]), findings.inputs(rows)
            return _cropped(torch.cat(pairs, 1), side, rng).chunk(2, 1)

        images = _cropped(clean.inputs(clean.draw(mixed, rng)), side, rng)
        one, other = (example - seed for seed, example in (found(mixed), found(mixed)))
        # Mostly near 0 or 1, as in MixUp: an even mix of two is fainter than either.
        weights = (torch.rand(mixed, generator=rng).logit() * _SHARPNESS).sigmoid()
        noisy = permix(images, one, other, weights.to(images.device))
        unchanged = max(1, round(_CLEAN_SHARE * count))
        noisy[:unchanged] = images[:unchanged]
        seeds, examples = found(count // 2)
        both = torch.cat([images, seeds, noisy, examples])
        images, noisy = (both.flip(3) if torch.rand((), generator=rng) < 0.5 else both).chunk(2)
        return images, noisy


def _charbonnier(images: Tensor, wanted: Tensor) -> Tensor:
    return ((images - wanted).square() + 1e-6).sqrt().mean()


def _cropped(images: Tensor, most: int, rng: torch.Generator) -> Tensor:
    for axis in (2, 3):
        side = min(most, images.shape[axis])
        starts = torch.randint(images.shape[axis] - side + 1, (len(images),), generator=rng)
        windows = images.unfold(axis, side, 1).movedim(axis, 1)
        images = windows[torch.arange(len(images)), starts].movedim(-1, axis)
    return images


class Finetuning(TrainingObjective):
    """Findings are to get their right answers, and clean inputs to keep those that they had."""

    def __init__(
        self, material: Splits, copy: Executor, original: Executor, variants: Variants
    ) -> None:
        self._variants = variants
        self._material, self._copy, self._original = material, copy, original
        self.module, self.steps = copy.module, _FINETUNING_STEPS
        self._has_classes = original.task.has_classes
        ids = material.training.findings.seed_ids
        self._weights = (1 / ids.bincount()[ids]).cpu()  # each seed counts alike
        self._spread = material.seeds.scores.float().nan_to_num(0, 0, 0).std(0).clamp(min=1e-12)

    def rate(self, parameter: Tensor) -> float:
        return _RELATIVE_RATE * float(parameter.detach().square().mean().sqrt())

    def loss(self, rng: torch.Generator, share: float) -> Tensor:
        clean, findings = self._material.training
        own = clean.draw(_FINETUNING_ROWS // 2, rng)
        found = self._weights.multinomial(_FINETUNING_ROWS // 4, True, generator=rng).to(own.device)
        varied = self._hardest(self._variants.draw(2 * _FINETUNING_ROWS, rng))
        rows, labels = torch.cat([own, varied.rows]), torch.cat([clean.labels[own], varied.labels])
        logits = self._copy.logits(
            torch.cat([clean.inputs(own), varied.inputs, findings.inputs(found)])
        )
        wrong = self._losses(logits, torch.cat([labels, findings.labels[found]]))
        # What the original makes of a clean input says more than its label, while that holds.
        holds = (labels == clean.labels[rows]).view(len(rows), -1).all(1)
        drift = self._drifts(logits[: len(rows)], self._original.run(clean.inputs(rows)).logits)
        return wrong.mean() + _PULL * (drift * holds).mean()

    def _hardest(self, drawn: Drawn) -> Drawn:
        if len(drawn.rows) <= _FINETUNING_ROWS:
            return drawn
        losses = self._losses(self._copy.run(drawn.inputs).logits, drawn.labels)
        chosen = losses.topk(_FINETUNING_ROWS).indices
        return Drawn(*(column[chosen] for column in drawn))

    def _losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        if not self._has_classes:
            return ((logits - labels) / self._spread).square().mean(1)
        return functional.cross_entropy(logits, labels, reduction="none")

    def _drifts(self, now: Tensor, before: Tensor) -> Tensor:
        if not self._has_classes:
            return self._losses(now, before)
        now, before = ((each / _TEMPERATURE).log_softmax(1) for each in (now, before))
        return functional.kl_div(now, before, reduction="none", log_target=True).sum(1)


@contextmanager
def learning(module: nn.Module) -> Iterator[list[nn.Parameter]]:
    """It stays in eval mode, so batch-norm keeps the statistics of the model's own training."""
    parameters = [p for p in module.parameters() if p.is_floating_point()]
    try:
        for parameter in parameters:
            parameter.requires_grad_()
        with torch.enable_grad():
            yield parameters
    finally:
        for parameter in parameters:
            parameter.requires_grad_(False).grad = None


_CHECKPOINT_SECONDS, _WARM_UP_STEPS = 20, 30


@dataclass
class Training:
    """One training, which may be spread over several runs of `harden`."""

    objective: TrainingObjective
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
        """Train until either total is reached, or for the objective's usual steps without a limit.

        The learning rate falls to 0 as the nearer limit is reached. At a signal, this saves a
        checkpoint and raises `Interrupted`.
        """
        if not max_steps and not max_seconds:
            max_steps = self.objective.steps
        with learning(self.objective.module) as parameters, deferred_signals() as signals:
            groups = [{"params": [p], "peak": self.objective.rate(p)} for p in parameters]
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
        if signals:
            raise Interrupted(signals[0], None)

    def _step(
        self,
        parameters: Sequence[nn.Parameter],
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
        self, parameters: Sequence[nn.Parameter], optimiser: torch.optim.Adam, rng: torch.Generator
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
        notes = dict(json.loads(notes_of(self.checkpoint) or "{}"))
        if notes.get("task") != self.setup_digest:
            raise InputError(
                f"{self.checkpoint} is from training on another corpus, method or --clean.",
                "Pass another -o, or delete it to start anew.",
            )
        return notes

    def _restore(
        self, parameters: Sequence[nn.Parameter], optimiser: torch.optim.Adam, rng: torch.Generator
    ) -> None:
        """Load the checkpoint, if there is one, into the parameters, the optimiser and `rng`."""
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
