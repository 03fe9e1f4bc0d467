"""Seeds from NumPy's archive format."""

import zipfile

import numpy as np

import fuzzcore

_HOW = "Save the seeds with numpy.savez(FILE, x=inputs, y=labels)."


class NpzFile(fuzzcore.Reader):
    """Inputs under `x`, their labels, if known, under `y`, and classes to aim at under `target`."""

    form = "FILE.npz"

    def accepts(self, source: str) -> bool:
        return source.lower().endswith(".npz")

    def read(self, source: str) -> fuzzcore.SeedData:
        path = fuzzcore.existing_file(source, "seeds file")
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise fuzzcore.InputError(f"{path} is cut short, or is no .npz file.", _HOW)
        try:
            with np.load(path, allow_pickle=False) as archive:
                names = archive.files
                # Labels under another name must not be passed over for the model's own answers.
                if "x" not in names or ("y" not in names and set(names) - {"x", "target"}):
                    raise fuzzcore.InputError(
                        f"{path} has no array '{'y' if 'x' in names else 'x'}'; "
                        f"it holds {', '.join(names) or 'nothing'}.",
                        f"{_HOW} Without labels, save x alone.",
                    )
                y, targets = archive.get("y"), archive.get("target")
                return fuzzcore.SeedData(archive["x"], y, targets=targets)
        except fuzzcore.InputError:
            raise
        except Exception as error:  # zipfile, zlib and NumPy each have their own
            raise fuzzcore.InputError(
                f"cannot read {path}: {error}.", f"{_HOW} Both must be plain arrays of numbers."
            ) from error
