"""Cut a corpus or a pack, or flip a bit in it, many times. Each must be reported or harmless."""

import argparse
import os
import random
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fuzzcore
from fuzzcore.corpus.storage import lock as folder
from fuzzcore.corpus.storage.records import Record

_PAGE = 4096
_VERDICTS = ("harmless", "WRONG", "reported", "reported, and salvaged")


def damaged(data: bytes, rng: random.Random) -> bytes:
    """Most bytes are pixels, so half of the flips aim at the pointers that start a page."""
    if (kind := rng.randrange(6)) < 2:
        end = rng.randrange(len(data))
        return data[: end - end % _PAGE * kind]
    place = rng.randrange(len(data))
    if kind == 4:
        place = min(len(data) - 1, place - place % _PAGE + rng.randrange(40))
    elif kind == 5:
        place = rng.randrange(2) * _PAGE + rng.randrange(152)
    return data[:place] + bytes([data[place] ^ 1 << rng.randrange(8)]) + data[place + 1 :]


def findings_in(path: Path) -> dict[object, tuple[bytes, bytes, float]]:
    return {
        (f.seed_index, f.oracle, f.region, f.outcome): (
            f.seed.tobytes(),
            f.input.tobytes(),
            f.distance,
        )
        for f in fuzzcore.open(path).findings()
    }


def verdict(path: Path, summary: fuzzcore.Summary, findings: dict[Any, Any]) -> str:
    saved = path.with_name("saved")
    result = fuzzcore.check(path, saved)
    readers: list[Callable[[], bool]] = [
        lambda: fuzzcore.open(path).summary() == summary,
        lambda: findings_in(path) == findings,
    ]
    for is_right in readers:
        try:
            if not is_right():
                return "WRONG"
        except fuzzcore.InputError:
            if result.whole:
                return "WRONG"
    if result.whole and path.is_dir():  # LMDB itself must be able to go on
        with folder.writing(path) as store:
            for size in (10, 100_000, 1000):
                store.commit({f"trial/{n}": Record({"text": size * "x"}) for n in range(20)})
        return "harmless" if fuzzcore.check(path).whole else "WRONG"
    if result.salvaged:
        # An earlier, farther example of a finding may stand in for a lost one.
        for key, (seed, example, distance) in findings_in(saved).items():
            true_seed, true_example, least = findings.get(key, (seed, None, 0))
            if seed != true_seed or not (example == true_example or distance > least):
                return "WRONG"
        if not fuzzcore.check(saved).whole:
            return "WRONG"
    return "harmless" if result.whole else _VERDICTS[2 + bool(result.salvaged)]


def in_a_child(judge: Callable[[], str]) -> str:
    """So that a signal is seen, and not suffered."""
    if not (child := os.fork()):
        try:
            os._exit(_VERDICTS.index(judge()))
        except BaseException:
            traceback.print_exc()
            os._exit(len(_VERDICTS))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return _VERDICTS[code] if 0 <= code < len(_VERDICTS) else f"CRASH ({code})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="A corpus or a pack. It is left as it is.")
    parser.add_argument("--times", type=int, default=300)
    parser.add_argument("--rng", type=int, default=0)
    options = parser.parse_args()
    source, rng, counts = options.source, random.Random(options.rng), Counter[str]()
    truth = fuzzcore.open(source).summary(), findings_in(source)
    data = (source / "data.mdb" if source.is_dir() else source).read_bytes()
    with tempfile.TemporaryDirectory() as place:
        work = Path(place, "work")
        path = work / "copy"
        file = path / "data.mdb" if source.is_dir() else path
        for _ in range(options.times):
            shutil.rmtree(work, ignore_errors=True)
            file.parent.mkdir(parents=True)
            file.write_bytes(damaged(data, rng))
            counts[in_a_child(lambda: verdict(path, *truth))] += 1
    print(dict(counts))
    sys.exit(any(name.startswith(("WRONG", "CRASH")) for name in counts))


if __name__ == "__main__":
    main()
