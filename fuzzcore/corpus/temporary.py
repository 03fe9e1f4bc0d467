"""The temporary folder of a campaign that was started in Python without `corpus=`."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path


class TemporaryCorpus:
    """A corpus's folder that is deleted when nothing refers to this object, or when Python exits.

    Each `Corpus` on the folder refers to it.
    """

    def __init__(self) -> None:
        # Models are looked for beside a corpus, so it does not lie directly among other folders.
        self.path = Path(tempfile.mkdtemp(prefix="fuzzcore-")).resolve() / "corpus"
        self._deletion = weakref.finalize(self, _delete, self.path.parent, os.getpid())
        _by_path[self.path] = self

    def keep(self) -> None:
        """Make the folder an ordinary corpus, which is never deleted."""
        self._deletion.detach()
        _by_path.pop(self.path, None)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Become None in a pickle, since another process cannot keep the folder."""
        return type(None), ()

    def __deepcopy__(self, memo: object) -> "TemporaryCorpus":
        return self


_by_path = weakref.WeakValueDictionary[Path, TemporaryCorpus]()


def _delete(folder: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked process has a copy of the object, but not the folder.
        shutil.rmtree(folder, ignore_errors=True)


def temporary_at(path: object) -> TemporaryCorpus | None:
    """Return the temporary corpus that has this path, or None for any other path or value."""
    if not (_by_path and isinstance(path, str | os.PathLike)):
        return None
    return _by_path.get(Path(os.path.realpath(path)))
