"""Importing a Python file that the user names by its path."""

import hashlib
import sys
from pathlib import Path
from types import ModuleType


def import_file(path: Path) -> ModuleType:
    """Run `path` as a module. Like a script, it can import the files beside it."""
    path = path.resolve()
    # Not the bare stem: a user's `random.py` must not take the place of another module.
    module = ModuleType(f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    folder = str(path.parent)
    sys.path.insert(0, folder)
    try:
        # From the source each time: cached bytecode misses an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    finally:
        # For imports inside its functions, but no longer ahead of installed packages.
        if folder in sys.path:
            sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)
    return module
