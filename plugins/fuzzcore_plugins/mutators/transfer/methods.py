"""The published methods, as settings of `Transfer`."""

from functools import partial
from typing import Any

from fuzzcore_plugins.mutators.transfer.mutator import Transfer


def _method(summary: str, **settings: Any) -> partial[Transfer]:
    """Return a factory for `Transfer` with other defaults, and with its own description."""
    method = partial(Transfer, **settings)
    method.__doc__ = f"{summary}\n\nIt is `transfer` with other defaults, and has the same options."
    return method


METHODS = {
    "fgsm": _method("FGSM: one step of the whole radius, on a surrogate.", steps=1, momentum=0),
    "bim": _method("BIM: small steps on a surrogate, without momentum.", momentum=0),
    "least-likely": _method(
        "BIM towards the surrogate's least likely class.", steps=10, momentum=0, target="least"
    ),
    "mi": _method("MI-FGSM: steps on a surrogate, with momentum."),
    "ni": _method("NI-FGSM: MI-FGSM with Nesterov's momentum, which looks ahead.", nesterov=True),
    "vmi": _method(
        "VMI-FGSM: MI-FGSM, corrected by the gradients at random neighbours.",
        around="variance",
        neighbours=20,
        beta=1.5,
    ),
    "rmi": _method(
        "TAEFuzz's RMI: MI-FGSM on the normalised gradients of neighbours at many radii.",
        around="radii",
        ensemble="gradients",
    ),
}
