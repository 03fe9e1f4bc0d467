"""The flags. They are taken as text and parsed with the settings, so that TOML and Python agree."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer


def _flag(metavar: str, panel: str, text: str, *names: str) -> Any:
    return typer.Option(
        *names, metavar=metavar, help=text, rich_help_panel=panel, show_default=False
    )


Text = str | None
Texts = list[str] | None

_MODEL, _SEARCH, _LIMITS, _MACHINE = "Model and seeds", "Search", "Limits", "Machine"
_COVERAGE, _LONG, _FILTERS = "Coverage", "Long campaigns", "Filters"

MODELS = "net.onnx, net.pt2, hf:org/name, timm:name, file.py:name, package.module:name"
SEEDS = "An .npz, .npy, IDX or CSV file, or a folder of images."

TheModel = Annotated[str, typer.Argument(metavar="MODEL", help=f"{MODELS}.")]
TheSeeds = Annotated[str, typer.Argument(metavar="SEEDS", help=SEEDS)]
Corpus = Annotated[Path, typer.Argument(metavar="CORPUS", help="The campaign's folder, or a pack.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]

SETTINGS: dict[str, Any] = {
    "corpus": Annotated[Text, _flag("CORPUS", "Options", "A new folder for it.", "-o", "--corpus")],
    "fail_above": Annotated[
        Text,
        _flag(
            "SHARE",
            "Options",
            "Exit 1 if over this share of seeds (0, 5%) is broken or skipped, or could be.",
        ),
    ],
    "plugin": Annotated[Texts, _flag("FILE.py", "Options", "Load a plugin. Repeatable.")],
    "model": Annotated[
        Text, _flag("MODEL", _MODEL, "Where the model is now, or a new one.", "--model")
    ],
    "weights": Annotated[Text, _flag("FILE", _MODEL, "A state dict to load into the model.")],
    "mean": Annotated[Text, _flag("A,B,C", _MODEL, "Subtracted from the 0..1 input, per channel.")],
    "std": Annotated[Text, _flag("A,B,C", _MODEL, "What the input is then divided by.")],
    "task": Annotated[
        Text,
        _flag("TASK", _MODEL, "classification or regression. Default: by the labels.", "--task"),
    ],
    "against": Annotated[
        Texts,
        _flag(
            "MODEL",
            _MODEL,
            "A model to disagree with; add ,weights= ,mean= ,std= ,size= to it. Repeatable.",
        ),
    ],
    "surrogate": Annotated[
        Texts,
        _flag("MODEL", _MODEL, "A model to take gradients from, written likewise. Repeatable."),
    ],
    "size": Annotated[Text, _flag("N|HxW", _MODEL, "Stretch images to this size.")],
    "resize": Annotated[Text, _flag("N", _MODEL, "Resize images so that their shorter side is N.")],
    "crop": Annotated[Text, _flag("N|HxW", _MODEL, "Then keep their middle.")],
    "classes": Annotated[
        Text,
        _flag("FILE|A,B", _MODEL, "The classes' names in the model's order, or a range: 1..10."),
    ],
    "features": Annotated[
        Text, _flag("FILE", _MODEL, "JSON: each feature's type, bounds, and if frozen.")
    ],
    "label": Annotated[
        Text, _flag("COLUMN", _MODEL, "The labels' column, array or file, or none.")
    ],
    "output": Annotated[
        Text, _flag("KEY", _MODEL, "Which of several outputs: a name, or a number from 0.")
    ],
    "threshold": Annotated[Text, _flag("T", _MODEL, "Above it, a single output means class 1.")],
    "force": Annotated[
        bool | None, _flag("", _MODEL, "Go on though the model seems wrongly wired.", "--force")
    ],
    "max_seeds": Annotated[Text, _flag("N", _MODEL, "Use a fixed subset, even across classes.")],
    "preset": Annotated[
        Text,
        _flag(
            "NAME",
            _SEARCH,
            "guided (the default), mul2, deeptest, deephunter, deepxplore, tensorfuzz or taefuzz.",
        ),
    ],
    "radius": Annotated[
        Text, _flag("R", _SEARCH, "How far a mutant may be from its seed: 2, 8/255.")
    ],
    "norm": Annotated[Text, _flag("NORM", _SEARCH, "l2 (the default), linf, l1 or l0.", "--norm")],
    "mutator": Annotated[Texts, _flag("SPEC", _SEARCH, "NAME or NAME:key=value,... Repeatable.")],
    "oracle": Annotated[Texts, _flag("SPEC", _SEARCH, "What counts as a failure. Repeatable.")],
    "scheduler": Annotated[Texts, _flag("SPEC", _SEARCH, "Which queue entries are mutated next.")],
    "queue_size": Annotated[
        Text, _flag("N", _SEARCH, "The most entries in the queue, besides seeds.")
    ],
    "black_box": Annotated[
        bool | None,
        _flag("", _SEARCH, "Use the outputs only: no gradients, no hooks.", "--black-box"),
    ],
    "findings_per_seed": Annotated[
        Text, _flag("N", _SEARCH, "Keep a seed's closest N. Default: 20.")
    ],
    "rng": Annotated[Text, _flag("N", _SEARCH, "The random seed. By default drawn and printed.")],
    "coverage": Annotated[
        Texts, _flag("SPEC", _COVERAGE, "A criterion, such as nc, kmnc:k=10 or none. Repeatable.")
    ],
    "layers": Annotated[
        Texts, _flag("GLOB,...", _COVERAGE, "Which layers count. Default: activations.")
    ],
    "profile": Annotated[
        Text, _flag("SEEDS", _COVERAGE, "Data that sets each neuron's usual range.")
    ],
    "time": Annotated[Text, _flag("T", _LIMITS, "Stop after this long: 90s, 10m, 2h, 1d.")],
    "samples": Annotated[Text, _flag("N", _LIMITS, "Stop after this many mutants were judged.")],
    "queries": Annotated[Text, _flag("N", _LIMITS, "Stop after this many rows through the model.")],
    "plateau": Annotated[Text, _flag("T", _LIMITS, "Stop after this long with nothing new.")],
    "device": Annotated[
        Text, _flag("NAME", _MACHINE, "A torch device, such as cuda. Default: cpu.")
    ],
    "threads": Annotated[Text, _flag("N", _MACHINE, "CPU threads. Default: the usable cores.")],
    "bfloat16": Annotated[
        bool | None,
        _flag(
            "",
            _MACHINE,
            "Search in bfloat16; findings are confirmed in float32.",
            "--bfloat16/--no-bfloat16",
        ),
    ],
    "workers": Annotated[Text, _flag("N", _MACHINE, "Search in N processes, each with --threads.")],
    "cluster": Annotated[
        Text,
        _flag("ADDRESS", _MACHINE, "Search on the workers of a Dask scheduler, or of its file."),
    ],
    "checkpoint": Annotated[
        Text, _flag("FILE", _LONG, "Also write a pack there, regularly and on exit.")
    ],
    "log": Annotated[
        Text, _flag("FILE", _LONG, "Append the totals and new findings, as JSON lines.")
    ],
    "resume": Annotated[
        bool | None,
        _flag(
            "", _LONG, "Go on if the corpus or checkpoint exists. Limits are totals.", "--resume"
        ),
    ],
    "new_model": Annotated[
        bool | None,
        _flag("", _LONG, "Accept other weights: replay, and mark what is fixed.", "--new-model"),
    ],
    "rate": Annotated[Text, _flag("N/s", _MACHINE, "The most queries a second, or N/m or N/h.")],
    "batch_size": Annotated[Text, _flag("N", _MACHINE, "The most rows in one call of the model.")],
}
FILTERS: dict[str, Any] = {
    "label": Annotated[Texts, _flag("CLASS", _FILTERS, "Of this true class. Repeatable.")],
    "predicted": Annotated[Texts, _flag("CLASS", _FILTERS, "Taken for this class. Repeatable.")],
    "mutator": Annotated[Texts, _flag("NAME", _FILTERS, "Made by this mutator. Repeatable.")],
    "oracle": Annotated[Texts, _flag("NAME", _FILTERS, "Failed by this oracle. Repeatable.")],
    "region": Annotated[Text, _flag("NAME", _FILTERS, "ball or transform.")],
    "max_distance": Annotated[Text, _flag("D", _FILTERS, "No farther than this from their seeds.")],
    "closest": Annotated[Text, _flag("N", _FILTERS, "Of those, only the closest N.")],
    "dismissed": Annotated[bool | None, _flag("", _FILTERS, "Dismissed ones too.", "--dismissed")],
}

Command = Callable[..., None]


def with_flags(
    names: Collection[str], table: Mapping[str, Any] = SETTINGS
) -> Callable[[Command], Command]:
    """Adds these flags to a command's own parameters. `**given` gets those that are set."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        shared = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag)
            for name, flag in table.items()
            if name in names and name not in (parameter.name for parameter in own)
        ]

        @functools.wraps(command)
        def with_flags(**values: Any) -> None:
            command(**{name: value for name, value in values.items() if value not in (None, [])})

        with_flags.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        with_flags.__annotations__ = {each.name: each.annotation for each in (*own, *shared)}
        return with_flags

    return decorate
