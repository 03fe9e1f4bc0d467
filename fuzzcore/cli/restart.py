"""Allocator settings that glibc reads only when a process starts."""

import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

_TUNABLES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
_CAMPAIGNS = ("demo", "run", "resume", "minimize")


def is_own_process() -> bool:
    """Whether the process runs only this command. Another program may have called our `main`."""
    program, *arguments = sys.argv
    is_ours = Path(program).name == "fuzzcore" or Path(program).match("fuzzcore/__main__.py")
    return is_ours and sys.orig_argv[-len(arguments) :] == arguments


def restart_with_steady_memory() -> None:
    """Run this same command again, in this same process, without glibc's caches of small blocks.

    They hold on to the splinters that aligning a tensor leaves, so freed tensors cannot merge and
    be reused, and a campaign's memory creeps up to twice what it needs.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if (
        is_own_process()
        and sys.argv[1] in _CAMPAIGNS
        and "tcache_count" not in tunables
        and platform.libc_ver()[0] == "glibc"
    ):
        wanted = {"GLIBC_TUNABLES": f"{tunables}:{_TUNABLES}".lstrip(":")}
        with suppress(OSError):
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | wanted)
