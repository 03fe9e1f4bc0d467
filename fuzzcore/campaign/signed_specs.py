"""Specs with a sign, as in `--mutator +rain` and `--mutator=-rain`, which add and remove."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, NoReturn, Self

from fuzzcore.errors import InputError
from fuzzcore.registry.discovery import Registry
from fuzzcore.registry.options import parse_spec
from fuzzcore.settings.declarations import KINDS, Trait, settings_with

#: The settings whose specs may have a sign.
SIGNED = [key for key in settings_with(Trait.CHANGEABLE) if key in KINDS]


class SignedSpecs(NamedTuple):
    """The specs of one setting, by their signs, which are taken off."""

    plain: list[str]
    added: list[str]
    #: These are the names that the components have in the campaign.
    removed: list[str]

    @classmethod
    def of(cls, specs: Sequence[str]) -> Self:
        texts = [spec.strip() for spec in specs]
        return cls(
            [text for text in texts if not text.startswith(("+", "-"))],
            [text[1:].strip() for text in texts if text.startswith("+")],
            [text[1:].strip() for text in texts if text.startswith("-")],
        )

    @property
    def has_signs(self) -> bool:
        return bool(self.added or self.removed)

    def applied_to(
        self, key: str, usual: Sequence[str], registry: Registry, package: str
    ) -> tuple[list[str], set[str]]:
        """Return the specs of a new campaign, and the names of those that the user has added.

        The plain specs take the place of the preset's `usual` ones, in which `package` wins a name.
        """
        kind, prefer = KINDS[key], None if self.plain else package
        parsed = [parse_spec(registry, kind, text, prefer) for text in self.plain or usual]
        specs = {each.name: each for each in parsed}
        for name in self.removed:
            if specs.pop(name, None) is None:
                self.refuse_unknown(key, name, [each.name for each in parsed])
        added = [parse_spec(registry, kind, text) for text in self.added]
        replaced = {name for each in added for name in getattr(each.entry.value, "replaces", ())}
        replaced |= {each.name for each in added}
        kept = [each for each in specs.values() if each.name not in replaced]
        if not (kept or added or key == "coverage"):
            raise InputError(f"the campaign would have no {kind}.", f"Add one with --{key} +NAME.")
        return [each.spec for each in (*kept, *added)], {each.name for each in added}

    @staticmethod
    def refuse_unknown(key: str, name: str, names: Collection[str]) -> NoReturn:
        raise InputError(
            f"the campaign has no {KINDS[key]} called '{name}' to remove.",
            f"Write --{key}=-NAME, without options. It has: {', '.join(names) or 'none'}.",
        )
