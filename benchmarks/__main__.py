"""List the benchmarks, or run one: `python -m benchmarks [NAME [ARGUMENTS]]`."""

import ast
import importlib
import os
import sys
import tempfile
from pathlib import Path


def summaries() -> dict[str, str]:
    """Return the first line of each benchmark's docstring by its name, without importing torch."""
    lines = {}
    for file in sorted(Path(__file__).parent.glob("[!_]*.py")):
        docstring = ast.get_docstring(ast.parse(file.read_text("utf-8"))) or ""
        lines[file.stem] = docstring.partition("\n")[0]
    return lines


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    benchmarks = summaries()
    if name in ("-h", "--help"):
        print("usage: python -m benchmarks NAME [ARGUMENTS]. NAME --help lists the arguments.\n")
        for name, summary in benchmarks.items():
            print(f"{name:10} {summary}")
        return
    if name not in benchmarks:
        sys.exit(f"There is no benchmark '{name}'. Choose from: {', '.join(benchmarks)}.")
    sys.argv[0] = f"python -m benchmarks {name}"  # argparse shows this in its messages
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        # fuzzcore keeps notes on each campaign in this folder. Those of a benchmark are of no use.
        os.environ["XDG_STATE_HOME"] = folder
        importlib.import_module(f"benchmarks.{name}").main(arguments)


if __name__ == "__main__":
    main()
