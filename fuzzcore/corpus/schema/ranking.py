"""Choosing the best example of each finding, and the findings that a seed has room for."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable

from fuzzcore.corpus.schema.findings import FindingRecord


def best_findings(
    findings: Iterable[FindingRecord], per_seed: int, dismissed: Container[FindingRecord] = ()
) -> list[FindingRecord]:
    """Return the `per_seed` best findings of each group, each with its best example.

    The order of `findings` does not matter. An example that is not dismissed beats any that is,
    and dismissed findings are returned without counting towards `per_seed`.
    """
    examples = defaultdict(list)
    for finding in findings:
        examples[finding.key, finding in dismissed].append(finding)
    best = [_best_example(versions) for versions in examples.values()]
    unmeasured = {finding.group for finding in best if finding.extent is None}

    def rank(finding: FindingRecord) -> tuple[object, ...]:
        extent = 0.0 if finding.group in unmeasured else finding.extent
        return finding in dismissed, extent, finding.distance_key, finding.key

    kept: dict[str, FindingRecord] = {}
    used_slots = Counter[object]()
    for finding in sorted(best, key=rank):
        if finding in dismissed:
            kept.setdefault(finding.key, finding)
        elif used_slots[finding.group] < per_seed:
            kept[finding.key] = finding
            used_slots[finding.group] += 1
    return list(kept.values())


def _best_example(versions: list[FindingRecord]) -> FindingRecord:
    """Return the mildest of a finding's examples or, unless all have an extent, the closest."""
    if all(each.extent is not None for each in versions):
        return min(versions, key=lambda each: each.sort_key)
    return min(versions, key=lambda each: (each.distance_key, each.extent is None))
