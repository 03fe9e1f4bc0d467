"""The attacks of Foolbox."""

import math
from typing import Any

from torch import Tensor

from fuzzcore_plugins.mutators.libraries import adapter
from fuzzcore_plugins.optional import library

_NORMS = {0: "l0", 1: "l1", 2: "l2", math.inf: "linf"}


class Foolbox(adapter.Adapter):
    """Run an attack of Foolbox, which must be installed. Other options go to the attack.

    attack: its class in foolbox.attacks, such as L2DeepFoolAttack or L2CarliniWagnerAttack.
    on: whether it attacks the model under test or the models of --surrogate.
    target: the class to reach: a number, own for each seed's own target class, least for the
        least likely class, or random.
    rows: the number of seeds to attack at once.
    """

    def configure(self, name: str, options: dict[str, Any]) -> None:
        self._foolbox = foolbox = library("foolbox")
        attack_class = adapter.find_attack(name, foolbox.attacks, foolbox.Attack)
        if "distance" in adapter.attack_parameters(attack_class, options):
            options["distance"] = getattr(foolbox.distances, self.setup.norm)
        try:
            self._attack = attack_class(**options)
        except (TypeError, AssertionError) as error:
            raise ValueError(f"{attack_class.__name__} cannot be made: {error}") from error
        # An attack that stays within a bound gets the campaign's radius as that bound.
        self._run_options = {}
        if isinstance(self._attack, foolbox.attacks.base.FixedEpsilonAttack):
            self._run_options = {"epsilon": self.setup.radius}
            if (norm := _NORMS.get(self._attack.distance.p)) != self.setup.norm:
                raise ValueError(
                    f"{attack_class.__name__} would take the radius for one in {norm}, and the "
                    f"norm is {self.setup.norm}. Pass --norm {norm}, or choose another attack."
                )

    def attack(self, model: adapter.CountingModel, inputs: Tensor, classes: Tensor) -> Tensor:
        foolbox = self._foolbox
        if self.target is None:
            criterion = foolbox.Misclassification(classes)
        else:
            criterion = foolbox.TargetedMisclassification(classes)
        wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=inputs.device)
        results: Tensor = self._attack.run(wrapped, inputs, criterion, **self._run_options)
        return results
