"""The Adversarial Robustness Toolbox."""

import math
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.aims import Aim
from fuzzcore_plugins.mutators.libraries.adapter import Adapter, Side, View
from fuzzcore_plugins.mutators.libraries.lookup import attack_named, parameters_of
from fuzzcore_plugins.optional import library

_ORDERS = {"l1": 1, "l2": 2, "linf": math.inf}
#: A universal perturbation is made for, and shared by, the seeds of one call.
_ROWS_IF_UNIVERSAL = 64


def _from_campaign(setup: fuzzcore.Setup, attack: str, parameters: set[str]) -> dict[str, Any]:
    """Options that keep the attack quiet, and near the ball."""
    options: dict[str, Any] = {"verbose": False, "attacker_params": {"verbose": False}}
    options["batch_size"] = _ROWS_IF_UNIVERSAL
    if setup.norm in _ORDERS and ("norm" in parameters or setup.norm == "linf"):
        options |= {"norm": _ORDERS[setup.norm], "eps": setup.radius, "eps_step": setup.radius / 4}
    if setup.norm == "l0" and attack == "PixelAttack":
        options["th"] = max(1, int(setup.radius) // setup.shape[0])
    if setup.norm == "l0" and attack == "SaliencyMapMethod":
        options |= {"theta": 1.0, "gamma": min(1.0, setup.radius / setup.space.size)}
    return {key: value for key, value in options.items() if key in parameters}


class Art(Adapter):
    """An evasion attack of ART, which must be installed. Other options go to the attack.

    attack: its class in art.attacks.evasion, such as DeepFool, CarliniL2Method,
        SaliencyMapMethod (JSMA), PixelAttack or UniversalPerturbation.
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
        self._art = art = library("art", "adversarial-robustness-toolbox")
        self._kind = attack_named(attack, art.attacks.evasion, art.attacks.EvasionAttack)
        name = self._kind.__name__
        parameters = parameters_of(self._kind, {key.partition(".")[0]: 0 for key in options})
        self._options = _from_campaign(setup, name, parameters)
        if "targeted" in parameters:
            self._options["targeted"] = target is not None
        elif target is not None and not ("Targeted" in name or name == "SaliencyMapMethod"):
            raise ValueError(f"{name} cannot aim at a class. Leave target= out.")
        for key, value in options.items():
            outer, _, inner = key.partition(".")
            self._options[outer] = self._options.get(outer, {}) | {inner: value} if inner else value
        super().__init__(setup, on, target, rows or _ROWS_IF_UNIVERSAL * ("Universal" in name))

    def attack(self, model: View, inputs: Tensor, classes: Tensor) -> Tensor:
        setup = self._setup
        classifier = self._art.estimators.classification.PyTorchClassifier(
            model,
            loss=torch.nn.CrossEntropyLoss(),
            input_shape=setup.shape,
            nb_classes=setup.classes,
            clip_values=(0.0, 1.0),
            device_type="cpu",
        )
        # Without labels it leaves the model's own answers. JSMA would take labels for targets.
        aims = None
        if self.aim is not None:
            aims = torch.nn.functional.one_hot(classes, setup.classes).float().cpu().numpy()
        attack = self._kind(classifier, **self._options)
        return torch.as_tensor(attack.generate(inputs.cpu().numpy(), aims))
