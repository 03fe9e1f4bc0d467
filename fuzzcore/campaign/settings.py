"""The former names of `fuzzcore.settings`, for the modules that still import them."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from fuzzcore.settings import declarations, parsing
from fuzzcore.settings.declarations import KINDS as KINDS
from fuzzcore.settings.parsing import resolve_paths as resolve_paths

RunOptions = SimpleNamespace(
    model_fields=dict.fromkeys(declarations.settings_with(declarations.Trait.RESUMABLE))
)
parse_user_settings = parsing.parse_for_run


if TYPE_CHECKING:
    from fuzzcore.settings.declarations import Settings as Settings
else:

    class Settings(declarations.Settings):
        def __init__(self, **given):
            super().__init__(**parsing.parse_settings(given))


def parse_settings(kind: object, given: Mapping[str, Any]) -> dict[str, Any]:
    return parsing.parse_for_resume(given) if kind is RunOptions else parsing.parse_settings(given)


def parse_for_command(command: str, keys: object, given: Mapping[str, Any]) -> dict[str, Any]:
    return parsing.parse_for_command(command, given)
