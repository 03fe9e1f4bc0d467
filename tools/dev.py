"""Set up `.venv` with the tested versions, then run the demo or the tests. Needs only Python.

python3 tools/dev.py demo [fuzzcore demo's flags]
python3 tools/dev.py test [pytest's arguments]
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
COMMANDS = {"demo": ["-m", "fuzzcore", "demo"], "test": ["-m", "pytest"]}


def set_up() -> None:
    """Install into `.venv`, unless that was done in this folder with the same dependencies."""
    pins = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    digest, stamp = hashlib.sha256(pins + bytes(ROOT)).hexdigest(), VENV / "installed"
    if stamp.exists() and stamp.read_text() == digest and PYTHON.exists():
        return
    print(f"Installing into {VENV}. The first time, this takes a few minutes.", file=sys.stderr)
    _run_or_exit(
        [sys.executable, "-m", "venv", str(VENV)],
        "Python cannot make a virtual environment. On Debian or Ubuntu, install python3-venv.",
    )
    # torchattacks, a peer in the tests, asks for torchvision and old pins, and needs neither.
    for packages in (["-e", ".[dev]"], ["--no-deps", "torchattacks"]):
        _run_or_exit(
            [str(PYTHON), "-m", "pip", "install", "-c", "constraints.txt", *packages],
            "pip could not install the dependencies. Fix what it says above, and run this again.",
        )
    stamp.write_text(digest)


def _run_or_exit(command: list[str], message: str) -> None:
    # Its output goes to standard error, so that even a first `demo --json` prints only JSON.
    if subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit(f"error: {message}")


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs before any metadata is read)
        sys.exit("error: fuzzcore needs Python 3.11 or later. Run this with a newer python3.")
    name, *arguments = sys.argv[1:] or [""]
    if name not in COMMANDS:
        sys.exit(__doc__)
    set_up()
    if name == "test":
        os.chdir(ROOT)
    elif "VIRTUAL_ENV" not in os.environ:
        print(f"To have the `fuzzcore` command, activate {PYTHON.parent}.", file=sys.stderr)
    command = [str(PYTHON), *COMMANDS[name], *arguments]
    if os.name == "nt":
        sys.exit(subprocess.call(command))
    os.execv(PYTHON, command)  # so that Ctrl-C reaches the campaign alone


if __name__ == "__main__":
    main()
