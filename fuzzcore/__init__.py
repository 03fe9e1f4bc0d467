"""A plugin-based, coverage-guided fuzzer for neural networks. `__init__.pyi` lists its names."""

import lazy_loader

# Each is imported on first use: torch takes seconds, and reading a corpus does not need it.
_public, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name == "__version__":
        from importlib.metadata import version

        return version("fuzzcore")
    globals()[name] = _public(name)
    return globals()[name]
