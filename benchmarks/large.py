"""Time whole commands, with their start-up, on a corpus of 100,000 findings.

The corpus is a real campaign on the demo's LeNet, so it can be resumed. Its findings are made up,
because a search for so many would take long. This benchmark needs no reference data.
"""

import os
import resource
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import fuzzcore
from benchmarks.support.arguments import make_parser
from benchmarks.support.campaigns import COMMAND
from fuzzcore.corpus.schema.findings import FindingRecord, checksum_of
from fuzzcore.corpus.schema.header import DISMISSALS, PROOFS, SUMMARY
from fuzzcore.corpus.schema.proofs import ProofSpec, StoredProof
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import create, snapshot, writing
from fuzzcore_corpora import DIGITS

MODEL = Path(f"{DIGITS}/lenet.onnx")
_CLASSES = 10


def write_seeds(file: Path, count: int, rng: int = 0) -> Path:
    """Write `count` distinct digits, which are the demo's with a little noise on their strokes."""
    with np.load(f"{DIGITS}/seeds.npz") as archive:
        rows = np.arange(count) % len(archive["y"])
        images, labels = archive["x"][rows], archive["y"][rows]
    noise = np.random.default_rng(rng).integers(0, 4, images.shape, np.uint8)
    np.savez(file, x=images - np.minimum(images, noise), y=labels)
    return file


def build(corpus: Path, findings: int) -> None:
    """Create a corpus in which seeds have one finding for each wrong class."""
    with tempfile.TemporaryDirectory() as folder:
        # An eighth leaves room for the seeds that the model gets wrong.
        seeds = write_seeds(Path(folder, "seeds.npz"), findings // 8 + 100)
        fuzzcore.run(MODEL, seeds, corpus=Path(folder, "c"), radius=6, samples=500, rng=1)
        with snapshot(Path(folder, "c")) as records:
            state = CorpusState.read(records)

    def example_of(finding: FindingRecord) -> NDArray[np.uint8]:
        # Noise in every third pixel makes a pack about as large as a real one.
        example: NDArray[np.uint8] = state.seeds[finding.seed].copy()
        part = example.reshape(-1)[::3]
        part ^= noise[(finding.seed * _CLASSES + finding.outcome) % len(noise), : len(part)]
        return example

    rng = np.random.default_rng(0)
    noise = rng.integers(0, 32, (1009, state.seeds[0].size), np.uint8)
    real, labels = state.findings[0], state.table.labels.tolist()
    mutators = list(state.header.components.mutators)
    pairs = [
        (seed, wrong)
        for seed in np.flatnonzero(state.table.usable).tolist()
        for wrong in range(_CLASSES)
        if wrong != labels[seed]
    ][:findings]
    rng.shuffle(pairs)  # A search stores findings in no order, which leaves pages partly empty.
    state.findings = []
    for number, (seed, wrong) in enumerate(pairs):
        finding = replace(
            real,
            seed=seed,
            outcome=wrong,
            label=labels[seed],
            predicted=wrong,
            symptom=f"{labels[seed]} is taken for {wrong}",
            confidence=rng.uniform(0.5, 1),
            distance=rng.uniform(0.5, 6),
            mutator=mutators[number % 2],
        )
        state.findings.append(replace(finding, checksum=checksum_of(example_of(finding))))
        state.seed_flags.tried[number % 2, seed] = state.seed_flags.broken[number % 2, seed] = True
    create(corpus, state.records(example_of))


def add_proof_and_dismissals(corpus: Path) -> None:
    """Dismiss every hundredth finding, and store a made-up verification."""
    with writing(corpus) as store:
        with snapshot(corpus) as records:
            state = CorpusState.read(records)
        state.dismissals = state.dismissals.adding(state.findings[::100])
        spec = ProofSpec("A made-up claim.", state.header.definition_digest, radius=1.0)
        state.proofs.all[state.findings[0].mutator] = StoredProof.new(spec, len(state.table))
        store.commit(
            {
                DISMISSALS: state.dismissals.record(),
                PROOFS: state.proofs.record(state.header),
                SUMMARY: state.summary().record(),
            }
        )


def seconds_of(*arguments: object) -> tuple[float, float]:
    """Run the command once, and return its wall time and its CPU time."""
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    command = [*COMMAND, *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    wall, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def print_times(name: str, times: Sequence[tuple[float, float]]) -> None:
    wall, cpu = map(statistics.median, zip(*times, strict=True))
    print(f"{name:45} {wall:5.2f} s, {cpu:5.2f} s of CPU", flush=True)


def time_reading(corpus: Path, rounds: int) -> None:
    """Print the median times of the commands that only read."""
    (closest,) = fuzzcore.findings(corpus, closest=1)
    for command, *flags in (
        ["status"],
        ["show", closest["id"]],
        ["findings"],
        ["findings", "--json"],
        ["findings", "--closest", "10"],
        ["findings", "--label", "3"],
        ["findings", "--mutator", closest["mutator"]],
    ):
        times = [seconds_of(command, corpus, *flags) for _ in range(rounds)]
        print_times(" ".join([command, corpus.name, *flags]), times)


def time_adding(corpus: Path, rounds: int) -> None:
    """Print the median time of adding 100 seeds to a copy of the corpus."""
    times = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            copy = shutil.copytree(corpus, Path(folder, "c"))
            os.sync()  # Otherwise the commit would also have to write the copy to disk.
            seeds = write_seeds(Path(folder, "more.npz"), 100, rng=1)
            times.append(seconds_of("add", copy, seeds, "--model", MODEL))
    print_times(f"add {corpus.name} (100 seeds)", times)


def main(arguments: list[str]) -> None:
    parser = make_parser(__doc__, ["small", "large", "proofs", "pack"])
    parser.add_argument("--findings", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="keep the corpora here, and use them again")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        for name, findings in {"small": 100, "large": options.findings}.items():
            if not (folder / name).exists():
                build(folder / name, findings)
        if "proofs" in options.parts and not (folder / "proofs").exists():
            add_proof_and_dismissals(shutil.copytree(folder / "large", folder / "proofs"))
        if "pack" in options.parts and not (folder / "pack").exists():
            fuzzcore.pack(folder / "large", folder / "pack")
        for name in options.parts:
            time_reading(folder / name, options.rounds)
            if name != "pack":
                time_adding(folder / name, options.rounds)
