"""The training loop, with checkpoints from which it goes on."""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fuzzcore.campaign.signals import deferred_signals
from fuzzcore.errors import InputError, Interrupted, RunError, log
from fuzzcore.hardening.export import notes_of, save_tensors
from fuzzcore.hardening.objectives import TrainingObjective, learning
from fuzzcore.target.calls import WatchedCall
from fuzzcore.util.progress import Progress

_CHECKPOINT_SECONDS, _WARM_UP_STEPS = 20, 30


@dataclass
class Training:
    lesson: TrainingObjective
    checkpoint: Path
    #: Tells this task from any other that may have left the checkpoint.
    task: str
    #: A digest of what is learnt, which changes as the campaign goes on.
    material: str
    steps: int = 0
    seconds: float = 0.0

    def run(self, most_steps: int | None, most_seconds: float | None, progress: Progress) -> None:
        """Limits are totals. The learning rate falls to nothing as the nearer is reached."""
        most_steps = most_steps or (None if most_seconds else self.lesson.steps)
        with learning(self.lesson.module) as parameters, deferred_signals() as signals:
            groups = [{"params": [p], "peak": self.lesson.rate(p)} for p in parameters]
            optimiser, rng = torch.optim.Adam(groups), torch.Generator().manual_seed(0)
            self._restore(parameters, optimiser, rng)
            started = saved = time.monotonic()
            before = self.seconds
            while not signals:
                self.seconds = before + time.monotonic() - started
                share = max(
                    self.steps / (most_steps or math.inf), self.seconds / (most_seconds or math.inf)
                )
                if share >= 1:
                    break
                loss = self._step(parameters, optimiser, rng, share)
                progress(f"Training, at a loss of {loss:.3g}, percent", int(100 * share), 100)
                if time.monotonic() - saved > _CHECKPOINT_SECONDS:
                    saved = self._save(parameters, optimiser, rng)
            self._save(parameters, optimiser, rng)
        if signals:
            raise Interrupted(signals[0], None)

    def _step(
        self,
        parameters: Sequence[nn.Parameter],
        optimiser: torch.optim.Adam,
        rng: torch.Generator,
        share: float,
    ) -> float:
        factor = min(1, (self.steps + 1) / _WARM_UP_STEPS) * (1 + math.cos(math.pi * share)) / 2
        for group in optimiser.param_groups:
            group["lr"] = factor * group["peak"]
        optimiser.zero_grad()
        with WatchedCall("the model"):
            (loss := self.lesson.loss(rng, share)).backward()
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
    ) -> float:
        tensors: dict[str, Tensor] = {"rng": rng.get_state()}
        for number, parameter in enumerate(parameters):
            own = {"value": parameter, **optimiser.state.get(parameter, {})}
            tensors |= {f"{number}/{name}": tensor for name, tensor in own.items()}
        facts = {name: getattr(self, name) for name in ("task", "material", "steps", "seconds")}
        self._stored()  # another training may have begun with the same -o
        save_tensors(tensors, self.checkpoint, json.dumps(facts))
        return time.monotonic()

    def _stored(self) -> dict[str, Any] | None:
        if not self.checkpoint.exists():
            return None
        facts = dict(json.loads(notes_of(self.checkpoint) or "{}"))
        if facts.get("task") != self.task:
            raise InputError(
                f"{self.checkpoint} is from training on another corpus, method or --clean.",
                "Pass another -o, or delete it to start anew.",
            )
        return facts

    def _restore(
        self, parameters: Sequence[nn.Parameter], optimiser: torch.optim.Adam, rng: torch.Generator
    ) -> None:
        if (facts := self._stored()) is None:
            return
        tensors = safetensors.torch.load_file(self.checkpoint)
        rng.set_state(tensors.pop("rng"))
        for key, tensor in tensors.items():
            number, _, name = key.partition("/")
            parameter = parameters[int(number)]
            if name == "value":
                parameter.data.copy_(tensor)
            else:
                is_count = name == "step"
                own = tensor if is_count else torch.empty_like(parameter).copy_(tensor)
                optimiser.state[parameter][name] = own
        if facts.get("material") == self.material:
            self.steps, self.seconds = facts["steps"], facts["seconds"]
            log.info(f"going on from step {self.steps:,} in {self.checkpoint}.")
        else:
            log.info(
                f"the findings have changed, so training starts again from step 0, "
                f"with the weights in {self.checkpoint}."
            )
