"""A plugin-based, coverage-guided fuzzer for neural networks. These are all of its public names."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fuzzcore.campaign.api import coverage as coverage
    from fuzzcore.campaign.api import merge as merge
    from fuzzcore.campaign.api import prune as prune
    from fuzzcore.campaign.api import resume as resume
    from fuzzcore.campaign.api import run as run
    from fuzzcore.corpus.check import check as check
    from fuzzcore.corpus.findings import Finding as Finding
    from fuzzcore.corpus.portable import pack as pack
    from fuzzcore.corpus.reader import Corpus as Corpus
    from fuzzcore.corpus.reader import open as open
    from fuzzcore.corpus.summary import Summary as Summary
    from fuzzcore.engine.batches import Cells as Cells
    from fuzzcore.engine.batches import Samples as Samples
    from fuzzcore.engine.batches import Trial as Trial
    from fuzzcore.engine.batches import Verdict as Verdict
    from fuzzcore.engine.contracts import Coverage as Coverage
    from fuzzcore.engine.contracts import Mutator as Mutator
    from fuzzcore.engine.contracts import Oracle as Oracle
    from fuzzcore.engine.contracts import Scheduler as Scheduler
    from fuzzcore.engine.contracts import Tracker as Tracker
    from fuzzcore.engine.mutation import Mutants as Mutants
    from fuzzcore.engine.mutation import Parents as Parents
    from fuzzcore.engine.mutation import Step as Step
    from fuzzcore.engine.queue import Queue as Queue
    from fuzzcore.engine.setup import Setup as Setup
    from fuzzcore.engine.transformation import Transformation as Transformation
    from fuzzcore.errors import FuzzcoreError as FuzzcoreError
    from fuzzcore.errors import InputError as InputError
    from fuzzcore.errors import Retry as Retry
    from fuzzcore.errors import RunError as RunError
    from fuzzcore.errors import Unavailable as Unavailable
    from fuzzcore.errors import existing_file as existing_file
    from fuzzcore.inputs.features import Feature as Feature
    from fuzzcore.inputs.images import Fit as Fit
    from fuzzcore.inputs.reading import Reader as Reader
    from fuzzcore.inputs.reading import SeedData as SeedData
    from fuzzcore.inputs.reading import SeedOptions as SeedOptions
    from fuzzcore.registry.files import import_file as import_file
    from fuzzcore.registry.hooks import hookimpl as hookimpl
    from fuzzcore.report.page.write import write_report as write_report
    from fuzzcore.target.model import Loader as Loader
    from fuzzcore.target.model import Model as Model
    from fuzzcore.target.objects import model_of as model_of
    from fuzzcore.target.target import Answer as Answer
    from fuzzcore.triage.api import adequacy as adequacy
    from fuzzcore.triage.api import minimize as minimize
    from fuzzcore.triage.api import rank as rank
    from fuzzcore.triage.api import replay as replay
    from fuzzcore.triage.compare import compare as compare
    from fuzzcore.triage.dismiss import dismiss as dismiss
    from fuzzcore.triage.export import export as export

    __version__: str

# Imported on first use: torch takes seconds, and reading a corpus does not need it.
_PUBLIC = {
    "campaign.api": ["run", "resume", "merge", "prune", "coverage"],
    "corpus.check": ["check"],
    "corpus.portable": ["pack"],
    "corpus.findings": ["Finding"],
    "corpus.reader": ["Corpus", "open"],
    "corpus.summary": ["Summary"],
    "engine.batches": ["Cells", "Samples", "Trial", "Verdict"],
    "engine.contracts": ["Coverage", "Mutator", "Oracle", "Scheduler", "Tracker"],
    "engine.mutation": ["Mutants", "Parents", "Step"],
    "engine.queue": ["Queue"],
    "engine.setup": ["Setup"],
    "engine.transformation": ["Transformation"],
    "errors": ["FuzzcoreError", "InputError", "Retry", "RunError", "Unavailable", "existing_file"],
    "inputs.features": ["Feature"],
    "inputs.images": ["Fit"],
    "inputs.reading": ["Reader", "SeedData", "SeedOptions"],
    "registry.files": ["import_file"],
    "registry.hooks": ["hookimpl"],
    "report.page.write": ["write_report"],
    "target.model": ["Loader", "Model"],
    "target.objects": ["model_of"],
    "target.target": ["Answer"],
    "triage.api": ["adequacy", "minimize", "rank", "replay"],
    "triage.compare": ["compare"],
    "triage.dismiss": ["dismiss"],
    "triage.export": ["export"],
}

if not TYPE_CHECKING:  # or a type checker would accept any name
    __all__ = sorted(name for names in _PUBLIC.values() for name in names)

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("fuzzcore")
        for module, names in _PUBLIC.items():
            if name in names:
                globals()[name] = getattr(import_module(f"fuzzcore.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'fuzzcore' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return __all__
