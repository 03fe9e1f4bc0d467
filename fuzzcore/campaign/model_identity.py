"""Whether a model with a campaign's weights is the campaign's model. Its answers tell."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor

from fuzzcore.campaign.model_paths import Code
from fuzzcore.campaign.preflight.model import choose_layout, reserve_queries, score_seeds
from fuzzcore.campaign.session import Session
from fuzzcore.contracts.setup import Setup
from fuzzcore.corpus.schema.counters import code_number
from fuzzcore.corpus.schema.header import CLAIMS, Header
from fuzzcore.corpus.schema.proofs import Claims
from fuzzcore.corpus.schema.seeds import same_scores
from fuzzcore.corpus.state import CorpusState
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.errors import InputError, log
from fuzzcore.target.executor import Executor
from fuzzcore.target.layer_discovery import discover_layers
from fuzzcore.target.model import definition_digest, weights_digest

_SEEDS_FOR_BLACK_BOX = 16
#: Another machine or batch size moves scores by less than this share of the largest.
_ROUNDING = 2e-5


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


def model_may_have_changed(header: Header, code: Code, is_requeued: bool) -> bool:
    """A mended model may answer as before for every seed. Then only its user knows.

    A requeued job repeats its flags, so there they say nothing new.
    """
    if code.fingerprint and code.fingerprint == header.fingerprint:
        return False
    is_opaque = code.model.black_box or code.model.file is None
    is_rewritten = definition_digest(code.model) != header.definition_digest
    return is_rewritten or (is_opaque and not is_requeued)


def require_same_behaviour(
    contents: CorpusState, code: Code, engine: Engine, queries: float
) -> None:
    """It runs the model only if that may have changed."""
    header, model, setup = contents.header, code.model, engine.setup
    is_same_weights = weights_digest(model) == header.weights_digest
    is_same_file = code.fingerprint is not None and code.fingerprint == header.fingerprint
    if is_same_weights and is_same_file and not model.black_box:
        return
    # Code may read a setting that no digest covers. A proof must not outlive a change to that.
    is_for_proofs = any(scope.idle for scope in header.components.mutators.values())
    is_for_proofs = is_for_proofs and queries > 2 * len(setup.seeds)
    is_same = is_same_weights and definition_digest(model) == header.definition_digest
    if is_same and not (model.black_box or is_for_proofs):
        return
    is_sampled = model.black_box and not is_for_proofs
    # Another model has other scores for any seed, but the same bare label for most.
    sample = max(_SEEDS_FOR_BLACK_BOX, queries / 10 if engine.evaluator.target.gives_labels else 0)
    ids = setup.seeds.some(int(min(len(setup.seeds), sample if is_sampled else math.inf)))
    ids = ids[torch.tensor(contents.table.whole, device=ids.device)[ids]]
    if len(ids):
        reserve_queries(engine.evaluator.target, queries, len(ids))
        drift = _require_same_answers(header, engine.evaluator.target, setup, ids)
        if not is_sampled:
            contents.claims.answers = drift
            _renew(contents.claims, "answers have", answers=drift)
    _require_same_layers(header, engine.evaluator.target, setup)


def lapse_evidence(session: Session, code: Code) -> None:
    """Forget the proofs and the attempts that were made on other code, at the next commit."""
    engine, header, definition = session.engine, session.header, definition_digest(code.model)
    if session.claims.all:
        _renew(session.claims, "code has", definition=definition)
        session.pending[CLAIMS] = session.claims.record(header)
    if code.fingerprint and code.fingerprint == header.fingerprint:
        definition = header.definition_digest  # a later release may convert the file otherwise
    in_rounds = [mutator.component.in_rounds for mutator in engine.mutators]
    if engine.marks.move_to_code(code_number(definition), in_rounds):
        engine.marks.start[0] = engine.spent().queries
        engine.pool.tried &= torch.from_numpy(engine.marks.tried.any(0)).to(engine.setup.device)
        log.info(
            "the model's code has changed, so a gate needs new attempts on the unbroken seeds."
        )


def _renew(claims: Claims, what: str, **subject: str | None) -> None:
    if lapsed := [name for name, claim in claims.all.items() if claim.renew(**subject)]:
        log.info(
            f"the model's {what} changed, so these claims are open again: {', '.join(lapsed)}."
        )


def _require_same_answers(
    header: Header, target: Executor, setup: Setup, ids: Tensor
) -> str | None:
    """Equal weights in other code may be another model, as may a black box.

    Returns a digest of answers that pass as the same, but that differ by more than rounding.
    """
    compact, before = setup.seeds.compact, setup.seeds.scores
    if len(ids) < len(compact):
        compact, before = compact[ids], before[ids]
    choose_layout(target, compact)
    now, stored = (
        score_seeds(target, compact, setup.space).cpu().numpy(),
        before.cpu().numpy(),
    )
    same = same_scores(now, stored) if now.shape == stored.shape else np.zeros(len(ids), np.bool_)
    if not (same.all() or (target.is_unsteady and now.shape == stored.shape)):
        likeness = "stands for" if target.opaque else "has the weights of"
        raise ChangedModel(
            f"the model {likeness} {header.model}, "
            f"but answers differently on {(~same).sum():,} of {len(same):,} seeds.",
        )
    largest = np.abs(stored[np.isfinite(stored)]).max(initial=0)
    is_close = np.allclose(now, stored, rtol=0, atol=_ROUNDING * largest, equal_nan=True)
    return None if is_close else hashlib.sha256(now.tobytes()).hexdigest()


def _require_same_layers(header: Header, target: Executor, setup: Setup) -> None:
    """Other code may give the layers other names."""
    if header.anatomy and not target.black_box:
        before, now = (
            target.anatomy,
            discover_layers(target, setup.seeds, header.settings["layers"]),
        )
        if [layer.neurons for layer in before.layers] != [layer.neurons for layer in now.layers]:
            raise ChangedModel(
                f"the model answers like {header.model}, but has other layers, "
                "so the campaign's coverage does not apply to it.",
            )
        target.anatomy = now
