"""What every guard does: blame, and check tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar, get_args

import torch
from torch import Tensor

from fuzzcore.engine.batches import Samples
from fuzzcore.engine.contracts import Component
from fuzzcore.engine.setup import Setup
from fuzzcore.errors import (
    FOREIGN_FAULTS,
    ModelError,
    RunError,
    describe,
)
from fuzzcore.target.anatomy import Reading
from fuzzcore.target.calls import Aborted, WatchedCall
from fuzzcore.units import shape_text

C = TypeVar("C", bound=Component)


@dataclass(eq=False)
class Guarded(Generic[C]):
    """A component under the name that it has in this campaign."""

    kind: ClassVar[str]
    contract: ClassVar[type[Component]]

    name: str
    origin: str
    component: C
    setup: Setup
    #: A component that broke in mid-call may be in no state worth saving.
    has_faulted: bool = False

    @contextmanager
    def blamed(self) -> Iterator[None]:
        with WatchedCall(f"the {self.kind} '{self.name}'"):
            try:
                yield
            except ModelError:
                raise
            except Aborted:
                self.has_faulted = True  # its state may be half changed
                raise
            except FOREIGN_FAULTS as error:
                raise self.fault(f"raised {describe(error)}") from error

    def check_declarations(self) -> None:
        """At start-up: are the attributes that the engine relies on in order?"""

    def fault(self, what: str) -> RunError:
        self.has_faulted = True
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

    def _numbers(self, value: object, role: str, count: int) -> Tensor:
        """Any kind of real number or bool will do."""
        is_real = isinstance(value, Tensor) and not value.is_complex()
        numbers = self._tensor(value.float() if is_real else value, role, torch.float32, (count,))  # type: ignore[attr-defined]
        if numbers.isnan().any():
            raise self.fault(f"returned NaN for {role}.")
        return numbers

    def _check_reads(self, reads: tuple[str, ...]) -> None:
        if not set(reads) <= set(known := get_args(Reading)):
            raise self.fault(f"reads {reads!r}, not a tuple of some of {known}.")

    def _kept(self, samples: Samples, choose: Callable[[Samples], object]) -> Samples:
        with self.blamed():
            keep = choose(samples.copy()) if len(samples) else None
        if keep is None:
            return samples
        return samples.take(self._tensor(keep, "rows to keep", torch.bool, (len(samples),)))


def _family(dtype: torch.dtype) -> str:
    if dtype == torch.bool or dtype.is_complex:
        return str(dtype)
    return "floating point" if dtype.is_floating_point else "integers"


def count_of(value: object) -> int:
    return value.numel() if isinstance(value, Tensor) else 0
