"""The command line of a benchmark."""

import argparse
from collections.abc import Collection


def make_parser(
    docstring: str | None, parts: Collection[str] = (), default: Collection[str] = ()
) -> argparse.ArgumentParser:
    """Return a parser that shows `docstring` as its help.

    If there are `parts`, the user may name some of them. The option `parts` then holds those names,
    or else `default`, or else all.
    """
    parser = argparse.ArgumentParser(
        description=docstring, formatter_class=argparse.RawDescriptionHelpFormatter
    )

    # Before Python 3.12, `choices` rejects an empty list of arguments.
    def known_part(name: str) -> str:
        if name not in parts:
            raise argparse.ArgumentTypeError(f"'{name}' is not one of {', '.join(parts)}")
        return name

    if parts:
        names = ", ".join(parts)
        parser.add_argument(
            "parts", nargs="*", type=known_part, default=list(default or parts), help=names
        )
    return parser
