"""An explained finding in a few words, in place of the JSON of its answers."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fuzzcore.corpus.overlays.scene import Scene, caption_of
from fuzzcore.corpus.schema.explanations import Explanation, Overlay
from fuzzcore.corpus.storage.records import CorruptRecord
from fuzzcore.inputs.classes import short_name

_MOST_ITEMS, _MOST_CHARACTERS = 5, 200


class Answers(NamedTuple):
    """Short forms of a finding's answers. One is empty if there is nothing short to say."""

    seed: str
    expected: str
    predicted: str


def title_of(explanation: Explanation, class_names: Sequence[str]) -> str:
    """Return a finding's kind and its class, such as "vanished: dog", or "" if it has no kind."""
    if explanation.subject is None or not explanation.kind:
        return explanation.kind
    return f"{explanation.kind}: {short_name(class_names, explanation.subject)}"


def answers_of(
    explanation: Explanation,
    label: object,
    predicted: object,
    shape: Sequence[int],
    class_names: Sequence[str],
) -> Answers:
    """Describe the overlays or, where there are none, the JSON of the `label` and the answer."""
    texts = [
        short_form(stored) if overlay is None else _overlay_text(overlay, shape, class_names)
        for overlay, stored in zip(explanation.overlays, (None, label, predicted), strict=True)
    ]
    return Answers(texts[0], texts[1], "no answer" if predicted is None else texts[2])


def remarks_on(scene: Scene) -> list[str]:
    """Say how large the wrong areas of a mask are, and whether a mask is left out."""
    name = short_name(scene.class_names, scene.subject or 0)
    sizes = (f"{area.sum():,} {kind}" for kind, area in scene.mutant.areas.items())
    remarks = [f"pixels of {name}: {', '.join(sizes)}"] if scene.mutant.areas else []
    if scene.is_damaged:
        remarks.append("a mask cannot be read: run `fuzzcore check`")
    return remarks


def box_text(corners: Sequence[float]) -> str:
    """Return x1, y1, x2, y2 in whole pixels."""
    return ", ".join(f"{round(value, 0) + 0.0:.6g}" for value in corners)


def short_form(value: object) -> str:
    """Return JSON as plain text. Many numbers, such as an embedding, say nothing and give ""."""
    if isinstance(value, dict):
        texts = ((key, short_form(item)) for key, item in value.items())
        return _listed([f"{key} {text}" for key, text in texts if text])
    if isinstance(value, list | tuple):
        if len(value) > _MOST_ITEMS and all(isinstance(item, int | float) for item in value):
            return ""
        return _listed(list(filter(None, map(short_form, value)))) if value else "none"
    if value is None:
        return ""
    return _cut(f"{value:.3g}" if isinstance(value, float) else str(value))


def _overlay_text(overlay: Overlay, shape: Sequence[int], class_names: Sequence[str]) -> str:
    """Name the subject's box, count the other boxes by class, and give the classes' areas."""
    subject = _listed([caption_of(box, class_names) for box in overlay.boxes if box.is_subject])
    others = Counter(box.label for box in overlay.boxes if not box.is_subject)
    texts = [
        short_name(class_names, label) + (f" ({count:,})" if count > 1 else "")
        for label, count in others.most_common()
    ]
    with suppress(CorruptRecord):
        if len(shape) == 3 and (mask := overlay.read_mask(shape[1:])) is not None:
            counts = np.bincount(mask[mask >= 0])
            for label in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist():
                texts.append(f"{short_name(class_names, label)} {counts[label] / counts.sum():.1%}")
    text = "; also ".join(filter(None, (subject, _listed(texts))))
    return text or ("nothing" if overlay.mask is None else "")


def _listed(texts: Sequence[str]) -> str:
    return _cut(", ".join([*texts[:_MOST_ITEMS], "…"] if len(texts) > _MOST_ITEMS else texts))


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "…"
