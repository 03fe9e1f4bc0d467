"""Measure the task detection on YOLOX-Nano and the COCO photos.

score      The mAP of the unchanged photos, from the COCO file and from the YOLO labels.
attack     The default search within L-infinity 2/255. onnxruntime and OpenCV confirm each finding.
black-box  The same from the model's outputs alone, against `sphere`.
speed      The share of a campaign's time, after its start-up, that the model takes.
"""

from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch

import fuzzcore
from benchmarks.support.arguments import make_parser
from benchmarks.support.campaigns import run_campaign, temporary_corpus
from benchmarks.support.data import data_folder
from benchmarks.support.detectors import is_confirmed, yolox
from benchmarks.support.timing import timing_calls
from fuzzcore.target.heads import WithHead
from fuzzcore.target.hooks import ActivationRecorder
from fuzzcore.target.process import keep_freed_memory

#: The model's passes, in torch and in onnxruntime, and fuzzcore's own work within those.
_MODEL_CALLS = (WithHead, "forward"), (torch.autograd, "grad")
_OWN_CALLS = (WithHead, "_decode"), (ActivationRecorder, "enter"), (ActivationRecorder, "leave")
_BALL = {"norm": "linf", "radius": "2/255"}


def _settings(label: str = "instances.json") -> dict[str, Any]:
    data = data_folder()
    return {
        "model": data / "detectors/yolox_nano.onnx",
        "head": "yolox",
        "seeds": data / "coco/images",
        "label": str(data / "coco" / label),
    }


def score() -> None:
    for label in ("instances.json", "labels"):
        result = fuzzcore.conditions(**_settings(label), mutator="reflect", rng=1)
        assert result.clean
        print(f"{label}: mAP {result.clean['score']:.4f}", flush=True)


def search(name: str, runs: int, **settings: Any) -> None:
    settings |= _settings() | _BALL
    detector = yolox(settings["model"])
    for rng in range(1, runs + 1):
        with temporary_corpus() as corpus:
            totals = fuzzcore.run(corpus=corpus, rng=rng, **settings)
            findings = list(fuzzcore.open(corpus).findings())
        kinds = Counter(kind for kind, *_ in {(f.kind, f.seed_index, f.box) for f in findings})
        confirmed = sum(is_confirmed(detector, finding) for finding in findings)
        print(
            f"{name}, --rng {rng}: {totals.seeds_broken} of {totals.seeds} seeds broken, "
            f"{dict(kinds.most_common())}, {confirmed} of {len(findings)} findings confirmed",
            flush=True,
        )


class _StartUp:
    """A plugin that empties lists of timings when the campaign's own clock starts."""

    def __init__(self, timings: list[list[float]]) -> None:
        self._timings = timings

    @fuzzcore.hookimpl
    def fuzzcore_progress(self, summary: fuzzcore.Summary) -> None:
        while self._timings:
            self._timings.pop().clear()


def speed(queries: int, threads: int | None) -> None:
    settings: dict[str, Any] = _settings() | {"queries": queries, "threads": threads, "rng": 1}
    keep_freed_memory()  # the command does this too
    searches: dict[str, dict[str, Any]] = {
        "default": {},
        "2/255": _BALL,
        "2/255, --black-box": _BALL | {"black_box": True},
        "deeptest": {"preset": "deeptest"},
    }
    for name, more in searches.items():
        with ExitStack() as stack:
            added, taken = (
                [stack.enter_context(timing_calls(*call)) for call in calls]
                for calls in (_MODEL_CALLS, _OWN_CALLS)
            )
            start_up = _StartUp([*added, *taken])
            total = run_campaign(**settings, **more, plugin=start_up).seconds
        share = (sum(map(sum, added)) - sum(map(sum, taken))) / total
        print(f"{name}: {share:.0%} of {total:.0f} s in the model", flush=True)


def main(arguments: list[str]) -> None:
    parser = make_parser(__doc__, ("score", "attack", "black-box", "speed"))
    parser.add_argument("--queries", type=int, default=500)
    parser.add_argument("--runs", type=int, default=3, help="for attack and black-box")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args(arguments)
    budget = {"runs": options.runs, "queries": options.queries, "threads": options.threads}
    if "score" in options.parts:
        score()
    if "attack" in options.parts:
        search("default", **budget)
    if "black-box" in options.parts:
        search("--black-box", black_box=True, **budget)
        search("sphere", black_box=True, mutator="sphere", **budget)
    if "speed" in options.parts:
        speed(options.queries, options.threads)
