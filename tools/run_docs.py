"""Run the commands and the code of the manual's worked pages, with the `fuzzcore` on the PATH.

A block whose first line is a comment with a file's name, such as `# shift.py`, is saved under that
name. Any other `sh` or `python` block is run. With pages as arguments, only their groups are run.

The plugin tutorial installs its package into the environment on the PATH, and removes it again.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DIGITS = ROOT / "corpora/fuzzcore_corpora/digits"
#: The pages of a group run in one new folder, in order, since each builds on those before it.
PAGE_GROUPS = (
    ["README.md", "docs/proofs.md", "docs/hardening.md", "docs/conditions.md"],
    ["docs/tutorial.md"],
    ["docs/plugin-tutorial.md"],
    ["docs/python.md"],
    ["docs/tasks.md"],
    ["docs/detection.md"],
    ["docs/segmentation.md"],
    ["docs/multilabel.md"],
    ["docs/embedding.md"],
    ["docs/plugins.md"],
)
#: Blocks that set up the checkout, or need files that are not bundled, are skipped.
_NOT_RUN = re.compile(r"tools/dev\.py|--vnnlib")


def run_page(page: Path, folder: Path) -> int:
    """Run a page's blocks in `folder`, and return how many it has. Exit if one fails."""
    blocks = re.findall(r"^```(sh|python|toml)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    for language, text in blocks:
        if name := re.match(r"# (\S+\.\w+)\n", text):
            (folder / name[1]).write_text(text, "utf-8")
        elif not _NOT_RUN.search(text):
            command = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
            done = subprocess.run([*command, text], cwd=folder, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{page.name}: this failed:\n{text}\n{done.stdout}{done.stderr}")
    return len(blocks)


def main() -> None:
    chosen = set(sys.argv[1:])
    if unknown := chosen.difference(*PAGE_GROUPS):
        sys.exit(f"{unknown.pop()} is not one of the worked pages.")
    for group in (group for group in PAGE_GROUPS if not chosen or chosen & set(group)):
        with tempfile.TemporaryDirectory() as folder:
            if {"README.md", "docs/plugins.md"} & set(
                group
            ):  # these stand for the reader's own model and seeds
                shutil.copy(DIGITS / "lenet.onnx", Path(folder, "net.onnx"))
                shutil.copy(DIGITS / "seeds.npz", folder)
            for page in group:
                print(f"{page}: {run_page(ROOT / page, Path(folder))} blocks", flush=True)


if __name__ == "__main__":
    main()
