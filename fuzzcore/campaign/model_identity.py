"""Checking the model of a campaign that goes on, and forgetting what held only for other code.

`corpus/identity.py` has the rule. This module runs the model where the rule needs its answers.
"""

import hashlib

import numpy as np
import torch

from fuzzcore.campaign.loading import LoadedModels
from fuzzcore.campaign.preflight.model import choose_layout, reserve_queries, run_seeds
from fuzzcore.campaign.session import Session
from fuzzcore.corpus.identity import Identity, identify
from fuzzcore.corpus.schema.counters import code_number
from fuzzcore.corpus.schema.header import PROOFS, Header
from fuzzcore.corpus.schema.proofs import StoredProofs
from fuzzcore.corpus.schema.seeds import same_scores
from fuzzcore.corpus.state import CorpusState
from fuzzcore.engine.fuzzer import Engine
from fuzzcore.errors import InputError, log
from fuzzcore.target.layer_discovery import discover_layers

_SEEDS_FOR_BLACK_BOX = 16
#: Another machine or batch size moves scores by less than this share of the largest.
_ROUNDING = 2e-5


class ChangedModel(InputError):
    """The model at hand is not the one that the corpus tests."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            cause,
            "Pass the original with --model and --weights. Or add --new-model to go on with this "
            "one: every finding is then replayed, and those that it gets right are marked fixed.",
        )


def require_same_weights(header: Header, models: LoadedModels) -> None:
    """Raise `ChangedModel` if the digests alone show that the model is another."""
    if identify(header, models.digests) is Identity.CHANGED:
        raise ChangedModel(
            f"the model's weights are not those that this corpus tests ({header.model})."
        )


def model_may_have_changed(header: Header, models: LoadedModels, is_repeated: bool) -> bool:
    """Return whether --new-model is to be believed without running the model.

    Equal answers for the seeds do not rule a change out, so the user knows best. But a job that
    `is_repeated` with the same flags says nothing new by passing that flag again.
    """
    if models.digests.is_same_file(header):
        return False
    hides_changes = models.target.black_box or models.target.file is None
    is_other = identify(header, models.digests) is not Identity.SAME
    return is_other or (hides_changes and not is_repeated)


def require_same_answers(
    contents: CorpusState, models: LoadedModels, engine: Engine, queries: float
) -> None:
    """Raise `ChangedModel` unless the model is the campaign's. It is run only if that is in doubt.

    Proofs are opened again if the answers are the same only within the rule's tolerance.
    """
    header, seeds, is_opaque = contents.header, engine.setup.seeds, models.target.black_box
    has_proofs = any(mutator.proof_only for mutator in header.components.mutators.values())
    checks_proofs = has_proofs and queries > 2 * len(seeds)
    # Code may read a setting that no digest covers. A proof must not outlive a change to that.
    may_hide_settings = checks_proofs and not models.digests.is_same_file(header)
    if identify(header, models.digests, is_opaque) is Identity.SAME and not may_hide_settings:
        return
    count: float = len(seeds)
    is_sampled = is_opaque and not checks_proofs
    if is_sampled:
        # Another model has other scores for any seed, but the same bare label for most.
        needed = queries / 10 if engine.target.traits.gives_labels else 0
        count = min(count, max(_SEEDS_FOR_BLACK_BOX, needed))
    ids = seeds.some(int(count))
    ids = ids[torch.tensor(contents.table.whole, device=ids.device)[ids]]
    if len(ids):
        reserve_queries(engine.target, queries, len(ids))
        drift = _compare_answers(header, models, engine, ids)
        if not is_sampled:
            contents.claims.answers = drift
            _reopen(contents.claims, "answers have", answers=drift)
    _require_same_layers(header, engine)


def forget_outdated_evidence(session: Session, models: LoadedModels) -> None:
    """Forget, at the next commit, the proofs and the attempts that were made on other code."""
    engine, header = session.engine, session.header
    definition = models.digests.definition_in(header)
    if session.claims.all:
        _reopen(session.claims, "code has", definition=definition)
        session.pending[PROOFS] = session.claims.record(header)
    flags, in_rounds = engine.seed_flags, [m.component.in_rounds for m in engine.mutators]
    if flags.move_to_code(code_number(definition), in_rounds):
        flags.start[0] = engine.usage().queries
        engine.queue.tried &= torch.from_numpy(flags.tried.any(0)).to(engine.setup.device)
        log.info(
            "the model's code has changed, so a gate needs new attempts on the unbroken seeds."
        )


def _reopen(claims: StoredProofs, what: str, **basis: str | None) -> None:
    """Open again the proofs that were made on another basis, and say so."""
    if names := [name for name, claim in claims.all.items() if claim.set_model(**basis)]:
        log.info(f"the model's {what} changed, so these claims are open again: {', '.join(names)}.")


def _compare_answers(
    header: Header, models: LoadedModels, engine: Engine, ids: torch.Tensor
) -> str | None:
    """Run these seeds, and raise `ChangedModel` if the answers are those of another model.

    Returns:
        A digest of the answers if they differ from the stored ones by more than rounding.
    """
    target, seeds = engine.target, engine.setup.seeds
    compact = seeds.compact if len(ids) == len(seeds) else seeds.compact[ids]
    choose_layout(target, compact)
    now = run_seeds(target, compact, engine.setup.space).scores.cpu().numpy()
    stored = seeds.scores[ids].cpu().numpy()
    if identify(header, models.digests, scores=(now, stored)) is Identity.CHANGED:
        differing = (~same_scores(now, stored)).sum() if now.shape == stored.shape else len(ids)
        relation = "stands for" if target.traits.opaque else "has the weights of"
        raise ChangedModel(
            f"the model {relation} {header.model}, "
            f"but answers differently on {differing:,} of {len(ids):,} seeds.",
        )
    largest = np.abs(stored[np.isfinite(stored)]).max(initial=0)
    is_close = np.allclose(now, stored, rtol=0, atol=_ROUNDING * largest, equal_nan=True)
    return None if is_close else hashlib.sha256(now.tobytes()).hexdigest()


def _require_same_layers(header: Header, engine: Engine) -> None:
    """Look for the layers again, since other code may have other ones, or other names for them."""
    target = engine.target
    if header.layer_map and not target.traits.black_box:
        before = target.layer_map.layers
        now = discover_layers(target, engine.setup.seeds, header.settings["layers"]).layers
        if [layer.neurons for layer in before] != [layer.neurons for layer in now]:
            raise ChangedModel(
                f"the model answers like {header.model}, but has other layers, "
                "so the campaign's coverage does not apply to it.",
            )
