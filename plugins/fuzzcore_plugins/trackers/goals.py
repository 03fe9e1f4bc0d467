"""What `margin` aims at: a wrong class, a split among models, or an output's drift."""

import torch
from torch import Tensor

import fuzzcore

FAR = 1e30


def _leads(logits: Tensor, classes: Tensor) -> Tensor:
    """`[rows, near]`: how far each of `classes` is ahead of every other class."""
    top, places = logits.topk(2, dim=1)
    rivals = torch.where(classes == places[:, :1], top[:, 1:], top[:, :1])
    return (logits.gather(1, classes) - rivals).clamp_(-FAR, FAR)


class Classes:
    """Goals are numbered from 0 to `count`, and a seed has `each` of them."""

    def __init__(self, setup: fuzzcore.Setup) -> None:
        self.count, self.each = setup.outputs, setup.outputs - 1

    def nearest(self, seeds: fuzzcore.Trial, most: int) -> tuple[Tensor, Tensor]:
        """`[rows, most]`: each seed's goals, and the margin that it lacks for them."""
        wrong = seeds.logits.clamp(-FAR, FAR).scatter(1, seeds.labels[:, None], -torch.inf)
        classes = wrong.argsort(dim=1, descending=True, stable=True)[:, :most]
        return classes, -_leads(seeds.logits, classes)

    def standing(self, trial: fuzzcore.Trial, goals: Tensor) -> tuple[Tensor, Tensor]:
        """`[rows, near]`: the margin for each goal, and whether a failure would be that goal's."""
        return _leads(trial.logits, goals.clamp(min=0)), goals == trial.predicted[:, None]

    def is_right(self, trial: fuzzcore.Trial) -> Tensor:
        return trial.predicted == trial.labels


class Splits(Classes):
    """Where models are compared, a class is reached when some choose it, and some do not."""

    def standing(self, trial: fuzzcore.Trial, goals: Tensor) -> tuple[Tensor, Tensor]:
        models = [trial.scores, *trial.against.unbind(1)]
        leads = torch.stack([_leads(scores, goals.clamp(min=0)) for scores in models])
        margins = leads.amax(0).minimum(-leads.amin(0))
        return margins, margins > 0


class Drifts(Classes):
    """In regression a goal is twice an output, plus 1 if that is to rise.

    Only the oracle knows how far is too far, so the margin nears 0 as the drift grows.
    """

    def __init__(self, setup: fuzzcore.Setup) -> None:
        self.count = self.each = 2 * setup.outputs
        spreads = setup.seeds.scores.nan_to_num(0, 0, 0).std(0, correction=0)
        self._units = spreads.where(spreads > 0, 1)

    def nearest(self, seeds: fuzzcore.Trial, most: int) -> tuple[Tensor, Tensor]:
        # With more goals than places, seeds take turns.
        goals = seeds.seed_ids[:, None] * most + torch.arange(most, device=seeds.seed_ids.device)
        return goals % self.count, torch.ones_like(goals).float()

    def standing(self, trial: fuzzcore.Trial, goals: Tensor) -> tuple[Tensor, Tensor]:
        drifts = (trial.scores - trial.seed_scores)[:, None]
        if trial.against.numel():
            drifts = trial.against - trial.scores[:, None]
        drifts = torch.stack([-drifts.amin(1), drifts.amax(1)], 2).div_(self._units[:, None])
        own = drifts.flatten(1).gather(1, goals.clamp(min=0))
        margins = torch.where(own > 0, -1 / (1 + own), own - 1).clamp_(min=-FAR)
        return margins, goals == drifts.flatten(1).argmax(1, keepdim=True)

    def is_right(self, trial: fuzzcore.Trial) -> Tensor:
        return torch.ones_like(trial.failed)


def goals_for(setup: fuzzcore.Setup) -> Classes:
    if setup.task == "regression":
        return Drifts(setup)
    return Splits(setup) if setup.against else Classes(setup)
