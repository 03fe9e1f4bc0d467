"""The training loop of `harden`, which saves checkpoints and resumes from them.

It minimises a loss from `objectives` with Adam, a short warm-up and a cosine decay. A checkpoint is
a safetensors file. It holds the random generator's state, each parameter with its optimiser state,
and JSON notes that say which training it belongs to and how far that has come.
"""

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
