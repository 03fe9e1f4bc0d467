"""Following the totals of a campaign that runs in another process."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from fuzzcore.corpus.reader import Corpus
from fuzzcore.corpus.storage.access import DamagedCorpus
from fuzzcore.corpus.storage.locks import has_writer
from fuzzcore.corpus.summary import Summary
from fuzzcore.errors import InputError

_SECONDS_BETWEEN_READS, _SECONDS_BETWEEN_CHECKS = 0.5, 0.1
#: The pause is at least this many times as long as a read, to leave the CPU to the campaign.
_PAUSE_PER_READ = 10
_MOST_FAILED_READS = 20


def watch(path: Path, is_over: Callable[[], bool]) -> Iterator[Summary]:
    """Yield the totals about twice a second, until the campaign stops or `is_over()`.

    A campaign counts as running for as long as it holds the run lock, even if its stored totals
    say that it has stopped, as they do while `resume` starts. Nothing stays open between reads.
    """
    failed_reads = 0
    while True:
        started, is_held = time.monotonic(), has_writer(path)
        try:
            summary = Corpus(path).summary()
        except InputError as error:
            # The writer may still be creating the corpus, or may have changed it during the read.
            failed_reads += 1
            if not is_held or isinstance(error, DamagedCorpus) or failed_reads > _MOST_FAILED_READS:
                raise
        else:
            if not is_held and (summary.stopped is not None or path.is_file()):
                return
            failed_reads = 0
            yield summary
        now = time.monotonic()
        due = now + max(_SECONDS_BETWEEN_READS, _PAUSE_PER_READ * min(now - started, 1))
        while time.monotonic() < due:
            if is_over():
                return
            time.sleep(_SECONDS_BETWEEN_CHECKS)
