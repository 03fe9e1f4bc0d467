"""The engine trusts no component: each call is checked here, and a fault names its author."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuzzcore.engine.batches import Mutants, Parents, Samples, Step, Trial, Verdict
from fuzzcore.engine.contracts import Component, Mutator, Oracle, Scheduler, Setup
from fuzzcore.engine.queue import Queue
from fuzzcore.errors import FOREIGN_FAULTS, RunError, describe
from fuzzcore.units import shape_text

OUTCOMES = 2**31

C = TypeVar("C", bound=Component)


@dataclass(frozen=True)
class Guarded(Generic[C]):
    """A component under the name that it has in this campaign."""

    kind: ClassVar[str]
    contract: ClassVar[type[Component]]

    name: str
    origin: str
    component: C
    setup: Setup

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except FOREIGN_FAULTS as error:
            raise self.fault(f"raised {describe(error)}") from error

    def fault(self, what: str) -> RunError:
        return RunError(
            f"the {self.kind} '{self.name}' (from {self.origin}) {what}",
            f"Fix the {self.kind}, or run without it. Nothing from that call was kept.",
        )

    def _tensor(
        self, value: object, role: str, dtype: torch.dtype, shape: tuple[int, ...]
    ) -> Tensor:
        """`value` as a plain tensor on the campaign's device, if it is what the contract asks."""
        if not isinstance(value, Tensor):
            raise self.fault(f"returned a {type(value).__name__} for {role}, not a torch tensor.")
        if _family(value.dtype) != _family(dtype) or value.layout != torch.strided:
            raise self.fault(f"returned {role} of {value.dtype}, not dense {_family(dtype)}.")
        if value.shape != shape:
            got = shape_text(tuple(value.shape))
            raise self.fault(f"returned {role} of shape {got}, not {shape_text(shape)}.")
        return value.detach().to(self.setup.device, dtype).contiguous()

    def _positions(self, value: object, role: str, count: int, end: int) -> Tensor:
        positions = self._tensor(value, role, torch.int64, (count,))
        if ((positions < 0) | (positions >= end)).any():
            raise self.fault(f"returned {role} outside 0 to {end - 1}.")
        return positions


def _family(dtype: torch.dtype) -> str:
    if dtype == torch.bool or dtype.is_complex:
        return str(dtype)
    return "floating point" if dtype.is_floating_point else "integers"


class GuardedScheduler(Guarded[Scheduler]):
    kind, contract = "scheduler", Scheduler

    def select(self, queue: Queue, count: int, rng: torch.Generator) -> Tensor:
        with self.blamed():
            entries = self.component.select(queue, count, rng)
        return self._positions(entries, "queue positions", count, len(queue))


class GuardedMutator(Guarded[Mutator]):
    kind, contract = "mutator", Mutator

    def mutate(self, seed_ids: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """Finite mutants of the right shape, and the seed id of each."""
        with self.blamed():
            result = self.component.mutate(Parents(seed_ids, self.setup.seeds), step)
        if isinstance(result, Mutants):
            count = result.parents.numel() if isinstance(result.parents, Tensor) else 0
            seed_ids = seed_ids[self._positions(result.parents, "parents", count, len(seed_ids))]
            result = result.inputs
        inputs = self._tensor(result, "mutants", torch.float32, (len(seed_ids), *self.setup.shape))
        # The sum is the quick test; it can also overflow, so the slow one has the last word.
        if not inputs.sum().isfinite() and not inputs.isfinite().all():
            raise self.fault("returned mutants that hold NaN or infinity.")
        return inputs, seed_ids


@dataclass(frozen=True)
class Ruling:
    """A verdict that was checked and completed, on the host."""

    failed: NDArray[np.bool_]
    abstained: NDArray[np.bool_]
    outcome: NDArray[np.int64]
    severity: NDArray[np.float32]


class GuardedOracle(Guarded[Oracle]):
    """Oracles get copies, so that what is stored is what the model was given."""

    kind, contract = "oracle", Oracle

    def screen(self, samples: Samples) -> Samples:
        if type(self.component).screen is Oracle.screen or not len(samples):
            return samples
        with self.blamed():
            keep = self.component.screen(samples.copy())
        if keep is None:
            return samples
        return samples.take(self._tensor(keep, "rows to keep", torch.bool, (len(samples),)))

    def judge(self, trial: Trial) -> Ruling:
        with self.blamed():
            verdict = self.component.judge(trial.copy())
        if not isinstance(verdict, Verdict):
            raise self.fault(f"returned a {type(verdict).__name__}, not a fuzzcore.Verdict.")

        def column(name: str, dtype: torch.dtype, default: Tensor | None = None) -> NDArray[Any]:
            value = getattr(verdict, name)
            value = default if value is None else value
            return self._tensor(value, f"'{name}'", dtype, (len(trial),)).cpu().numpy()

        abstained = column("abstained", torch.bool, torch.zeros_like(trial.predicted).bool())
        failed = column("failed", torch.bool) & ~abstained
        outcome = column("outcome", torch.int64, trial.predicted)
        severity = column("severity", torch.float32, torch.full_like(trial.distances, torch.inf))
        if (failed & ((outcome < 0) | (outcome >= OUTCOMES))).any():
            raise self.fault(f"returned an outcome outside 0 to {OUTCOMES - 1}.")
        if np.isnan(severity[failed]).any():
            raise self.fault("returned a severity of NaN for a row that fails.")
        return Ruling(failed, abstained, outcome, severity)
