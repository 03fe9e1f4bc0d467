"""Run the commands and the code of the manual's worked pages, with the `fuzzcore` on the PATH.

Each page gets an empty folder. A block whose first line is `# NAME` with a suffix is saved under
that name, and any other `sh` or `python` block is run.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DIGITS = ROOT / "corpora/fuzzcore_corpora/digits"
#: Each with the pages before it in the same folder.
STORIES = (
    ["README.md", "docs/proofs.md", "docs/hardening.md"],
    ["docs/tutorial.md"],
    ["docs/plugin-tutorial.md"],
)
#: What sets up the checkout, and what needs files that are not bundled.
_NOT_RUN = re.compile(r"tools/dev\.py|--vnnlib")


def run_page(page: Path, folder: Path) -> int:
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
    for story in STORIES:
        with tempfile.TemporaryDirectory() as folder:
            if "README.md" in story:  # the reader's own
                shutil.copy(DIGITS / "lenet.onnx", Path(folder, "net.onnx"))
                shutil.copy(DIGITS / "seeds.npz", folder)
            for page in story:
                print(f"{page}: {run_page(ROOT / page, Path(folder))} blocks", flush=True)


if __name__ == "__main__":
    main()
