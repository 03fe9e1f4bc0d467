"""Foolbox."""

import math
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.aims import Aim
from fuzzcore_plugins.mutators.libraries.adapter import Adapter, Side, View
from fuzzcore_plugins.mutators.libraries.lookup import attack_named, parameters_of
from fuzzcore_plugins.optional import library

_NORMS = {0: "l0", 1: "l1", 2: "l2", math.inf: "linf"}


class Foolbox(Adapter):
    """An attack of Foolbox, which must be installed. Other options go to the attack.

    attack: its class in foolbox.attacks, such as L2DeepFoolAttack or L2CarliniWagnerAttack.
    on: the model that it attacks.
    target: a class to reach; each seed's own, from SEEDS; its least likely; or a random one.
    rows: the seeds to give it at once.
    """

    def __init__(
        self,
        setup: fuzzcore.Setup,
        *,
        attack: str,
        on: Side = "target",
        target: Aim = None,
        rows: Annotated[int, Field(ge=1)] | None = None,
        **options: Any,
    ) -> None:
        self._foolbox = foolbox = library("foolbox")
        kind = attack_named(attack, foolbox.attacks, foolbox.Attack)
        if "distance" in parameters_of(kind, options):
            options["distance"] = getattr(foolbox.distances, setup.norm)
        try:
            self._attack = kind(**options)
        except (TypeError, AssertionError) as error:
            raise ValueError(f"{kind.__name__} cannot be made: {error}") from error
        self._budget = {}
        if isinstance(self._attack, foolbox.attacks.base.FixedEpsilonAttack):
            self._budget = {"epsilon": setup.radius}
            if (norm := _NORMS.get(self._attack.distance.p)) != setup.norm:
                raise ValueError(
                    f"{kind.__name__} would take the radius for one in {norm}, and the norm is "
                    f"{setup.norm}. Pass --norm {norm}, or choose another attack."
                )
        super().__init__(setup, on, target, rows)

    def attack(self, model: View, inputs: Tensor, classes: Tensor) -> Tensor:
        foolbox = self._foolbox
        goal = foolbox.Misclassification if self.aim is None else foolbox.TargetedMisclassification
        wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=inputs.device)
        found: Tensor = self._attack.run(wrapped, inputs, goal(classes), **self._budget)
        return found
