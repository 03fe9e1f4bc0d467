"""The flags. They are taken as text and parsed with the settings, so that TOML and Python agree."""

from pathlib import Path
from typing import Annotated, Any

import typer


def _flag(metavar: str, panel: str, text: str, *names: str) -> Any:
    return typer.Option(
        *names, metavar=metavar, help=text, rich_help_panel=panel, show_default=False
    )


def given(arguments: dict[str, Any], *others: str) -> dict[str, Any]:
    """The settings among a command's arguments."""
    settings = {key: value for key, value in arguments.items() if key not in ("as_json", *others)}
    return {key: value for key, value in settings.items() if value not in (None, [])}


Text = str | None
Texts = list[str] | None

_MODEL, _SEARCH, _LIMITS, _MACHINE = "Model and seeds", "Search", "Limits", "Machine"
_COVERAGE, _LONG, _FILTERS = "Coverage", "Long campaigns", "Filters"

MODELS = "net.onnx, net.pt2, hf:org/name, timm:name, file.py:name, package.module:name"
SEEDS = "An .npz, .npy, IDX or CSV file, or a folder of images."

TheModel = Annotated[str, typer.Argument(metavar="MODEL", help=f"{MODELS}.")]
TheSeeds = Annotated[str, typer.Argument(metavar="SEEDS", help=SEEDS)]
Corpus = Annotated[Path, typer.Argument(metavar="CORPUS", help="The campaign's folder, or a pack.")]
NewCorpus = Annotated[Text, _flag("CORPUS", "Options", "A new folder for it.", "-o", "--corpus")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]
FailAbove = Annotated[
    Text,
    _flag(
        "SHARE",
        "Options",
        "Exit 1 if more than this share of seeds (0, 5%) is broken or skipped, or one is untried.",
    ),
]
Plugin = Annotated[Texts, _flag("FILE.py", "Options", "Load a plugin. Repeatable.")]

Model = Annotated[Text, _flag("MODEL", _MODEL, "Where the campaign's model is now.", "--model")]
Weights = Annotated[Text, _flag("FILE", _MODEL, "A state dict to load into the model.")]
Mean = Annotated[Text, _flag("A,B,C", _MODEL, "Subtracted from the 0..1 input, per channel.")]
Std = Annotated[Text, _flag("A,B,C", _MODEL, "What the input is then divided by.")]
Task = Annotated[
    Text, _flag("TASK", _MODEL, "classification or regression. Default: by the labels.", "--task")
]
Against = Annotated[
    Texts,
    _flag(
        "MODEL",
        _MODEL,
        "A model to disagree with; add ,weights= ,mean= ,std= ,size= to it. Repeatable.",
    ),
]
Surrogate = Annotated[
    Texts, _flag("MODEL", _MODEL, "A model to take gradients from, written likewise. Repeatable.")
]
Size = Annotated[Text, _flag("N|HxW", _MODEL, "Stretch images to this size.")]
Resize = Annotated[Text, _flag("N", _MODEL, "Resize images so that their shorter side is N.")]
Crop = Annotated[Text, _flag("N|HxW", _MODEL, "Then keep their middle.")]
Classes = Annotated[
    Text, _flag("FILE|A,B", _MODEL, "The classes' names in the model's order, or a range: 1..10.")
]
Features = Annotated[
    Text, _flag("FILE", _MODEL, "JSON: each feature's type, bounds, and if frozen.")
]
Label = Annotated[Text, _flag("COLUMN", _MODEL, "The labels' column, array or file, or none.")]
Output = Annotated[
    Text, _flag("KEY", _MODEL, "Which of several outputs: a name, or a number from 0.")
]
Threshold = Annotated[Text, _flag("T", _MODEL, "Above it, a single output means class 1.")]
Force = Annotated[
    bool | None, _flag("", _MODEL, "Go on though the model seems wrongly wired.", "--force")
]
MaxSeeds = Annotated[Text, _flag("N", _MODEL, "Use a fixed subset, even across classes.")]

Preset = Annotated[
    Text,
    _flag(
        "NAME",
        _SEARCH,
        "guided (the default), mul2, deeptest, deephunter, deepxplore, tensorfuzz or taefuzz.",
    ),
]
Radius = Annotated[Text, _flag("R", _SEARCH, "How far a mutant may be from its seed: 2, 8/255.")]
Norm = Annotated[Text, _flag("NORM", _SEARCH, "l2 (the default), linf, l1 or l0.", "--norm")]
Mutator = Annotated[Texts, _flag("SPEC", _SEARCH, "NAME or NAME:key=value,... Repeatable.")]
Oracle = Annotated[Texts, _flag("SPEC", _SEARCH, "What counts as a failure. Repeatable.")]
Scheduler = Annotated[Texts, _flag("SPEC", _SEARCH, "Which queue entries are mutated next.")]
QueueSize = Annotated[Text, _flag("N", _SEARCH, "The most entries in the queue, besides seeds.")]
BlackBox = Annotated[
    bool | None, _flag("", _SEARCH, "Use the outputs only: no gradients, no hooks.", "--black-box")
]
FindingsPerSeed = Annotated[Text, _flag("N", _SEARCH, "Keep a seed's closest N. Default: 20.")]
Rng = Annotated[Text, _flag("N", _SEARCH, "The random seed. By default drawn and printed.")]

Coverage = Annotated[
    Texts, _flag("SPEC", _COVERAGE, "A criterion, such as nc, kmnc:k=10 or none. Repeatable.")
]
Layers = Annotated[Texts, _flag("GLOB,...", _COVERAGE, "Which layers count. Default: activations.")]
Profile = Annotated[Text, _flag("SEEDS", _COVERAGE, "Data that sets each neuron's usual range.")]

Time = Annotated[Text, _flag("T", _LIMITS, "Stop after this long: 90s, 10m, 2h, 1d.")]
Samples = Annotated[Text, _flag("N", _LIMITS, "Stop after this many mutants were judged.")]
Queries = Annotated[Text, _flag("N", _LIMITS, "Stop after this many rows through the model.")]
Plateau = Annotated[Text, _flag("T", _LIMITS, "Stop after this long with nothing new.")]

Device = Annotated[Text, _flag("NAME", _MACHINE, "A torch device, such as cuda. Default: cpu.")]
Threads = Annotated[Text, _flag("N", _MACHINE, "CPU threads. Default: the usable cores.")]
Workers = Annotated[Text, _flag("N", _MACHINE, "Search in N processes, each with --threads.")]
Cluster = Annotated[
    Text, _flag("ADDRESS", _MACHINE, "Search on the workers of a Dask scheduler, or of its file.")
]
Checkpoint = Annotated[
    Text, _flag("FILE", _LONG, "Also write a pack there, regularly and on exit.")
]
Log = Annotated[Text, _flag("FILE", _LONG, "Append the totals and new findings, as JSON lines.")]
Resume = Annotated[
    bool | None,
    _flag("", _LONG, "Go on if the corpus or checkpoint exists. Limits are totals.", "--resume"),
]
NewModel = Annotated[
    bool | None,
    _flag("", _LONG, "Accept other weights: replay, and mark what is fixed.", "--new-model"),
]
Rate = Annotated[Text, _flag("N/s", _MACHINE, "The most queries a second, or N/m or N/h.")]
BatchSize = Annotated[Text, _flag("N", _MACHINE, "The most rows in one call of the model.")]

OnlyLabel = Annotated[Texts, _flag("CLASS", _FILTERS, "Of this true class. Repeatable.")]
OnlyPredicted = Annotated[Texts, _flag("CLASS", _FILTERS, "Taken for this class. Repeatable.")]
OnlyMutator = Annotated[Texts, _flag("NAME", _FILTERS, "Made by this mutator. Repeatable.")]
OnlyOracle = Annotated[Texts, _flag("NAME", _FILTERS, "Failed by this oracle. Repeatable.")]
OnlyRegion = Annotated[Text, _flag("NAME", _FILTERS, "ball or transform.")]
MaxDistance = Annotated[Text, _flag("D", _FILTERS, "No farther than this from their seeds.")]
Closest = Annotated[Text, _flag("N", _FILTERS, "Of those, only the closest N.")]
Dismissed = Annotated[bool | None, _flag("", _FILTERS, "Dismissed ones too.", "--dismissed")]
