"""A model that the user's own code builds."""

import inspect

from torch import nn

import fuzzcore


class PythonFile(fuzzcore.Loader):
    """Runs the file. NAME is an nn.Module, or a function of no arguments that makes one."""

    form = "FILE.py:NAME"

    def accepts(self, source: str) -> bool:
        return source.endswith(".py") or source.rpartition(":")[0].endswith(".py")

    def load(self, source: str) -> fuzzcore.Model:
        file, name = (source, "") if source.endswith(".py") else source.rsplit(":", 1)
        path = fuzzcore.existing_file(file, "model file")
        names = vars(fuzzcore.import_file(path))
        if name not in names:
            own = [key for key, value in names.items() if _may_be_model(value, names["__name__"])]
            raise fuzzcore.InputError(
                f"{path} defines no '{name}'." if name else f"which model in {path} is meant?",
                f"Write {path}:NAME. It defines: {', '.join(own) or 'no model'}.",
            )
        value = names[name]
        if callable(value) and not isinstance(value, nn.Module):
            try:
                inspect.signature(value).bind()
            except TypeError as error:
                raise fuzzcore.InputError(
                    f"{source} needs arguments ({error}).",
                    "Add a function of no arguments that returns the nn.Module, and name that.",
                ) from None
            value = value()
        if not isinstance(value, nn.Module):
            raise fuzzcore.InputError(
                f"{source} gives a {type(value).__name__}, not a torch.nn.Module.",
                "Name the module, or a function of no arguments that returns it.",
            )
        return fuzzcore.Model(value, file=path)


def _may_be_model(value: object, module: str) -> bool:
    return isinstance(value, nn.Module) or getattr(value, "__module__", None) == module
