"""Keeping the ids that format 1 gave to findings outside the ball.

All mutators shared such an id. It now belongs to the mutator whose example was stored under it.
"""

from collections.abc import Iterable
from dataclasses import replace

from fuzzcore.corpus.schema.findings import FindingRecord


class OldIds:
    """The findings that have an id of format 1. No two of them have the same."""

    def __init__(self, *corpora: Iterable[FindingRecord]) -> None:
        """Take the ids from the stored findings of some corpora. An earlier corpus comes first.

        Within a corpus, a retired finding comes last, since a current one may have taken its id.
        """
        owners: dict[str, str] = {}
        seen = set()
        for findings in corpora:
            outside = (finding for finding in findings if finding.region != "ball")
            for finding in sorted(outside, key=lambda each: each.retired_as is not None):
                if finding.key not in seen and not finding.has_own_id:
                    owners.setdefault(finding.shared_key, finding.key)
                seen.add(finding.key)
        self._keys = set(owners.values())

    def applied_to(self, finding: FindingRecord) -> FindingRecord:
        """Return the finding under its old id if it has one, and otherwise under its own."""
        has_own_id = finding.region != "ball" and finding.key not in self._keys
        if has_own_id == finding.has_own_id:
            return finding
        return replace(finding, has_own_id=has_own_id)
