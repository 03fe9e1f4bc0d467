"""What every command's result has in common."""

from typing import Any


class Result:
    """A dataclass whose attributes are the keys of the JSON output."""

    def as_dict(self) -> dict[str, Any]:
        return dict(vars(self))


def gate(bad: int, total: int, what: str, most: float) -> dict[str, Any]:
    """The verdict of --fail-above, where so many seeds are `what`."""
    passed = bad <= most * total + 1e-9
    reason = (
        f"{bad:,} of {total:,} seeds ({bad / total:.2%}) are {what}, "
        f"{'within' if passed else 'above'} the limit of {most * 100:g}%"
    )
    return {"passed": passed, "reason": reason}
