"""Writing answers that are lists of tags, in the form in which the labels came.

The task's `label_form` has `tags`: what a stored answer calls each of the model's outputs. For
labels that were lists it has `separator`, which is None for lists in brackets. For labels in titled
columns it has `titles`, and the `numbers` of their tags.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def tag_rows(form: Mapping[str, Any], answers: Sequence[Any]) -> NDArray[np.uint8]:
    """Return `[answers, tags]`: 1 where an answer has a tag. A missing answer has none."""
    numbers = {tag: number for number, tag in enumerate(form["tags"])}
    rows = np.zeros((len(answers), len(form["tags"])), np.uint8)
    for row, tags in zip(rows, answers, strict=True):
        row[[numbers[tag] for tag in tags or ()]] = 1
    return rows


def tag_cells(form: Mapping[str, Any], answers: Sequence[Any]) -> list[str]:
    """Return each answer as the text of one cell."""
    if "separator" not in form:
        return list(map(json.dumps, tag_rows(form, answers).tolist()))
    separator, names = form["separator"], map(str, form["tags"])
    # A name must not hold the separator, nor look like a formula, which would be escaped.
    if separator and not any(separator in name or name[:1] in "=+-@" for name in names):
        return [separator.join(map(str, tags or ())) for tags in answers]
    return [json.dumps(tags, ensure_ascii=False) for tags in answers]


def titled_columns(
    form: Mapping[str, Any], labels: Sequence[Any], taken: Collection[str]
) -> dict[str, list[int]]:
    """Return a column of 0 and 1 for each title, or none if some title is `taken` already."""
    titles = form.get("titles", ()) if "tags" in form else ()
    if not titles or any(title in taken for title in titles):
        return {}
    return dict(zip(titles, tag_rows(form, labels).T[form["numbers"]].tolist(), strict=True))
