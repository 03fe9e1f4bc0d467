"""Damage copies of a corpus or a pack, by cutting the file short or flipping one bit.

Every damage must be either reported or harmless. A wrong result or a crash makes the script fail.
"""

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
from fuzzcore.corpus.storage import access
from fuzzcore.corpus.storage.records import Record

#: In bytes: an LMDB page, the pointers at its start, and the header on each of pages 0 and 1.
_PAGE, _PAGE_POINTERS, _FILE_HEADER = 4096, 40, 152
_VERDICTS = ("harmless", "WRONG", "reported", "reported, and salvaged")


def damaged(data: bytes, rng: random.Random) -> bytes:
    """Return `data` cut short, or with one bit flipped.

    Most bytes are pixels, so half of the flips aim at LMDB's pointers and headers.
    """
    kind = rng.choice(["cut", "cut at a page", "flip", "flip", "flip a pointer", "flip a header"])
    place = rng.randrange(len(data))
    page_start = place - place % _PAGE
    if kind == "cut":
        return data[:place]
    if kind == "cut at a page":
        return data[:page_start]
    if kind == "flip a pointer":
        place = min(len(data) - 1, page_start + rng.randrange(_PAGE_POINTERS))
    elif kind == "flip a header":
        place = rng.randrange(2) * _PAGE + rng.randrange(_FILE_HEADER)
    flipped = bytearray(data)
    flipped[place] ^= 1 << rng.randrange(8)
    return bytes(flipped)


def findings_in(path: Path) -> dict[object, tuple[bytes, bytes, float]]:
    """Return each finding's seed, example and distance, by what tells findings apart."""
    return {
        (f.seed_index, f.oracle, f.region, f.outcome): (
            f.seed.tobytes(),
            f.input.tobytes(),
            f.distance,
        )
        for f in fuzzcore.open(path).findings()
    }


def verdict(path: Path, summary: fuzzcore.Summary, findings: dict[Any, Any]) -> str:
    """Return one of `_VERDICTS` for a damaged copy, given the original's summary and findings."""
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
        with access.writing(path) as store:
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
    if result.whole:
        return "harmless"
    return "reported, and salvaged" if result.salvaged else "reported"


def in_a_child(judge: Callable[[], str]) -> str:
    """Call `judge` in a child process, so that a crash becomes a verdict too."""
    child = os.fork()
    if child == 0:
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
