"""Where each of this user's campaigns has its code. A corpus itself never chooses code to run."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fuzzcore.campaign.groups import OTHERS
from fuzzcore.campaign.settings import Resumption, anchored
from fuzzcore.corpus.schema import Header, digest
from fuzzcore.errors import RunError, log
from fuzzcore.files import replacing, state_folder


def remember(header: Header, settings: Resumption) -> None:
    """Objects that were passed in Python cannot be remembered; their owner passes them again."""
    names = "model", "weights", "device", *(() if settings.cluster else ("threads", "workers"))
    values = {name: getattr(settings, name) for name in names}
    values = {name: value for name, value in values.items() if _is_plain(value)}
    values["plugin"] = list(filter(_is_plain, settings.plugin))
    values["bfloat16"] = settings.bfloat16
    for flag in OTHERS:
        if all(_is_plain(other["model"]) for other in getattr(settings, flag)):
            values[flag] = getattr(settings, flag)
    _note(header, anchored(values, Path.cwd()))


def inherit(header: Header, sources: Sequence[Header]) -> None:
    """For a merged campaign: the model of any of its sources, and the plugins of all."""
    if known := list(filter(None, map(recall, [header, *sources]))):
        plugins = dict.fromkeys(file for values in known for file in values.get("plugin", ()))
        _note(header, known[0] | {"plugin": list(plugins)})


def recall(header: Header) -> dict[str, Any]:
    return {key: value for key, value in _read(_path(header)).items() if key != "bfloat16"}


def used_bfloat16(header: Header) -> bool:
    """Whether the last run searched in bfloat16. Only a resumed search needs to know."""
    return bool(_read(_path(header)).get("bfloat16"))


def every_model() -> set[str]:
    """Of all of this user's campaigns."""
    return {str(_read(path).get("model")) for path in _folder().glob("*.json")}


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text()))
    except (OSError, ValueError):
        return {}


def _note(header: Header, values: dict[str, Any]) -> None:
    try:
        with replacing(_path(header)) as file:
            file.write(json.dumps(values, default=os.fspath).encode())
    except RunError as error:
        log.warning(f"{error.cause}\nTo resume this campaign, name its model and plugins again.")


def _is_plain(value: object) -> bool:
    return isinstance(value, str | int | os.PathLike)


def _folder() -> Path:
    return state_folder() / "campaigns"


def _path(header: Header) -> Path:
    # Hashed: the id comes from a corpus, which must not be able to name a file.
    return _folder() / f"{digest(header.id, header.model_id)}.json"
