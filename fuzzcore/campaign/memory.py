"""Where each of this user's campaigns has its code. A corpus itself never chooses code to run."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import platformdirs

from fuzzcore.campaign.settings import OTHERS, Resumption, anchored
from fuzzcore.errors import log


def remember(campaign_id: str, settings: Resumption) -> None:
    """Objects that were passed in Python cannot be remembered; their owner passes them again."""
    values = {name: getattr(settings, name) for name in ("model", "weights", "device", "threads")}
    values = {name: value for name, value in values.items() if _is_plain(value)}
    values["plugin"] = list(filter(_is_plain, settings.plugin))
    for flag in OTHERS:
        if all(_is_plain(other["model"]) for other in getattr(settings, flag)):
            values[flag] = getattr(settings, flag)
    path = _path(campaign_id)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps(anchored(values, Path.cwd()), default=os.fspath))
        partial.replace(path)
    except OSError as error:
        log.warning(
            f"cannot note the model's path in {path.parent}: {error.strerror}.\n"
            "To resume this campaign, name its model and plugins again."
        )


def recall(campaign_id: str) -> dict[str, Any]:
    try:
        return dict(json.loads(_path(campaign_id).read_text()))
    except (OSError, ValueError):
        return {}


def _is_plain(value: object) -> bool:
    return isinstance(value, str | int | os.PathLike)


def _path(campaign_id: str) -> Path:
    # Hashed: the id comes from a corpus, which must not be able to name a file.
    name = hashlib.sha256(campaign_id.encode()).hexdigest()[:32]
    return platformdirs.user_state_path("fuzzcore") / "campaigns" / f"{name}.json"
