"""Record the exact results of some short campaigns, or check that the code still gives them.

The campaigns are in tests/compatibility/recorded_campaigns.py. Record them again only after a
change that is meant to alter the search, and say so in the changelog.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parent.parent / "tests/compatibility"
RECORD = FOLDER / "recorded_campaigns.json"
#: The exit code when the results differ on a machine whose arithmetic differs too.
CANNOT_COMPARE = 77
#: Each library picks its kernels by the processor, and kernels round differently. These settings
#: pick one thread, and the kernels that every x86-64 processor has.
PINNED_KERNELS = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_CBWR": "COMPATIBLE",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "OPENBLAS_CORETYPE": "Nehalem",
    "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR",
    "OPENCV_IPP": "disabled",
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX,-AVX2,-FMA,-FMA4",
}


def run_campaigns(names: Sequence[str]) -> Any:
    """Run the named campaigns, or else all, in one child process, and return their results."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "results.json")
        child = subprocess.run(
            [sys.executable, FOLDER / "recorded_campaigns.py", output, *names],
            env=os.environ | PINNED_KERNELS | {"XDG_STATE_HOME": folder},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if child.returncode:
            sys.exit(f"The campaigns did not finish:\n{child.stdout}")
        return json.loads(output.read_text("utf-8"))


def first_difference(recorded: Sequence[str], actual: Sequence[str]) -> str | None:
    """Return the first pair of lines that differ, as text, or None if all are the same."""
    for old, new in itertools.zip_longest(recorded, actual, fillvalue="(nothing)"):
        if old != new:
            return f"  recorded: {old}\n  actual:   {new}"
    return None


def check(names: Sequence[str]) -> int:
    """Compare the campaigns with the record, print how they differ, and return an exit code."""
    recorded, actual = json.loads(RECORD.read_text("utf-8")), run_campaigns(names)
    names = names or list(recorded["campaigns"] | actual["campaigns"])
    differences = []
    for name in names:
        old, new = recorded["campaigns"].get(name, []), actual["campaigns"].get(name, [])
        if difference := first_difference(old, new):
            differences.append(f"{name} differs:\n{difference}")
    if not differences:
        print(f"Campaigns that are as recorded: {len(names)} of {len(names)}.")
        return 0
    probes = recorded["arithmetic"]
    if changed := [name for name in probes if probes[name] != actual["arithmetic"][name]]:
        print(
            "The campaigns cannot be compared, because this machine or these versions of the "
            f"libraries give other results even without fuzzcore, for: {', '.join(changed)}."
        )
        return CANNOT_COMPARE
    print("\n".join(differences))
    print(f"Campaigns that are as recorded: {len(names) - len(differences)} of {len(names)}.")
    return 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--check", nargs="*", metavar="NAME", help="compare these campaigns, or all; write nothing"
    )
    names = parser.parse_args().check
    if names is not None:
        sys.exit(check(names))
    RECORD.write_text(json.dumps(run_campaigns([]), indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
