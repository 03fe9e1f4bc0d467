"""Whether a model with a campaign's weights is the campaign's model. Its answers tell."""

import torch
from torch import Tensor

from fuzzcore.campaign import health
from fuzzcore.campaign.code import Code
from fuzzcore.corpus.contents import Contents
from fuzzcore.corpus.schema import Header
from fuzzcore.engine.engine import Engine
from fuzzcore.engine.setup import Setup
from fuzzcore.errors import InputError
from fuzzcore.target.model import definition_digest, weights_digest
from fuzzcore.target.survey import survey
from fuzzcore.target.target import Target

_SEEDS_FOR_BLACK_BOX = 16


class ChangedModel(InputError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            cause,
            "Pass the original with --model and --weights. Or add --new-model to go on with this "
            "one: every finding is then replayed, and those that it gets right are marked fixed.",
        )


def require_same_weights(header: Header, code: Code) -> None:
    if not code.has_weights_of(header):
        raise ChangedModel(
            f"the model's weights are not those that this corpus tests ({header.model})."
        )


def may_differ(header: Header, code: Code, is_requeued: bool) -> bool:
    """A mended model may answer as before for every seed. Then only its user knows.

    A requeued job repeats its flags, so there they say nothing new.
    """
    if code.fingerprint and code.fingerprint == header.fingerprint:
        return False
    is_opaque = code.model.black_box or code.model.file is None
    is_rewritten = definition_digest(code.model) != header.definition_digest
    return is_rewritten or (is_opaque and not is_requeued)


def require_same_behaviour(contents: Contents, code: Code, engine: Engine, queries: float) -> None:
    """It runs the model only if that may have changed."""
    header, model, setup = contents.header, code.model, engine.setup
    digests = weights_digest(model), definition_digest(model)
    if model.black_box or digests != (header.weights_digest, header.definition_digest):
        ids = setup.seeds.some(_SEEDS_FOR_BLACK_BOX if model.black_box else len(setup.seeds))
        ids = ids[torch.tensor(contents.table.whole, device=ids.device)[ids]]
        if len(ids):
            health.reserve_queries(engine.examiner.target, queries, len(ids))
            _require_same_answers(header, engine.examiner.target, setup, ids)
        _require_same_layers(header, engine.examiner.target, setup)


def _require_same_answers(header: Header, target: Target, setup: Setup, ids: Tensor) -> None:
    """Equal weights in other code may be another model, as may a black box."""
    compact, before = setup.seeds.compact, setup.seeds.scores
    if len(ids) < len(compact):
        compact, before = compact[ids], before[ids]
    health.choose_layout(target, compact)
    scores = health.score_seeds(target, compact, setup.space)
    same = torch.zeros(len(ids), dtype=torch.bool)
    if scores.shape == before.shape:
        same = scores.isclose(before, rtol=1e-3, atol=1e-3, equal_nan=True).all(1)
    if not (same.all() or (target.is_unsteady and scores.shape == before.shape)):
        likeness = "stands for" if target.is_closed else "has the weights of"
        raise ChangedModel(
            f"the model {likeness} {header.model}, "
            f"but answers differently on {(~same).sum():,} of {len(same):,} seeds.",
        )


def _require_same_layers(header: Header, target: Target, setup: Setup) -> None:
    """Other code may give the layers other names."""
    if header.anatomy and not target.black_box:
        before, now = target.anatomy, survey(target, setup.seeds, header.settings["layers"])
        if [layer.neurons for layer in before.layers] != [layer.neurons for layer in now.layers]:
            raise ChangedModel(
                f"the model answers like {header.model}, but has other layers, "
                "so the campaign's coverage does not apply to it.",
            )
        target.anatomy = now
