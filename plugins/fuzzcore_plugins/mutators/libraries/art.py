"""The evasion attacks of the Adversarial Robustness Toolbox (ART)."""

import math
from typing import Any

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.libraries import adapter
from fuzzcore_plugins.optional import library

_ORDERS = {"l1": 1, "l2": 2, "linf": math.inf}
#: ART's batch size. It is also the default `rows` of a universal perturbation, which is made for
#: the seeds of one call and shared by them.
_BATCH_SIZE = 64


def _default_options(setup: fuzzcore.Setup, attack: str, parameters: set[str]) -> dict[str, Any]:
    """Return default options that silence an attack, and give it the campaign's norm and radius.

    `attack` is the name of the attack's class. Options that are not in `parameters` are left out.
    """
    options: dict[str, Any] = {
        "verbose": False,
        "attacker_params": {"verbose": False},
        "batch_size": _BATCH_SIZE,
    }
    # An attack without the parameter `norm` measures its `eps` in L-infinity.
    if setup.norm in _ORDERS and ("norm" in parameters or setup.norm == "linf"):
        options |= {"norm": _ORDERS[setup.norm], "eps": setup.radius, "eps_step": setup.radius / 4}
    if setup.norm == "l0" and attack == "PixelAttack":  # `th` counts pixels, not values.
        options["th"] = max(1, int(setup.radius) // setup.shape[0])
    if setup.norm == "l0" and attack == "SaliencyMapMethod":
        options |= {"theta": 1.0, "gamma": min(1.0, setup.radius / setup.space.size)}
    return {key: value for key, value in options.items() if key in parameters}


class Art(adapter.Adapter):
    """Run an evasion attack of ART, which must be installed. Other options go to the attack.

    attack: its class in art.attacks.evasion, such as DeepFool, CarliniL2Method,
        SaliencyMapMethod (JSMA), PixelAttack or UniversalPerturbation.
    on: whether it attacks the model under test or the models of --surrogate.
    target: the class to reach: a number, own for each seed's own target class, least for the
        least likely class, or random.
    rows: the number of seeds to attack at once.
    """

    def configure(self, name: str, options: dict[str, Any]) -> None:
        self._art = art = library("art", "adversarial-robustness-toolbox")
        self._class = adapter.find_attack(name, art.attacks.evasion, art.attacks.EvasionAttack)
        name = self._class.__name__
        parameters = adapter.attack_parameters(self._class, (k.partition(".")[0] for k in options))
        self._options = _default_options(self.setup, name, parameters)
        if "targeted" in parameters:
            self._options["targeted"] = self.target is not None
        elif self.target is not None and not ("Targeted" in name or name == "SaliencyMapMethod"):
            raise ValueError(f"{name} cannot aim at a class. Leave target= out.")
        for key, value in options.items():
            # A key such as attacker_params.max_iter sets one entry of a dict.
            outer, _, inner = key.partition(".")
            self._options[outer] = self._options.get(outer, {}) | {inner: value} if inner else value
        if "Universal" in name:
            self.rows = self.rows or _BATCH_SIZE

    def attack(self, model: adapter.CountingModel, inputs: Tensor, classes: Tensor) -> Tensor:
        classifier = self._art.estimators.classification.PyTorchClassifier(
            model,
            loss=torch.nn.CrossEntropyLoss(),
            input_shape=self.setup.shape,
            nb_classes=self.setup.classes,
            clip_values=(0.0, 1.0),
            device_type="cpu",
        )
        # Without a target, pass no labels: JSMA would take them for targets. ART then moves away
        # from the model's own answers.
        targets = None
        if self.target is not None:
            targets = torch.nn.functional.one_hot(classes, self.setup.classes).float().cpu().numpy()
        attack = self._class(classifier, **self._options)
        return torch.as_tensor(attack.generate(inputs.cpu().numpy(), targets))
