"""Ends what is left of one local Ray. As a script, it does so when its parent dies.

After a kill, Ray's agents would stay for a minute, and its folder for good.
"""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterable

import psutil

INNER = "ray"  # Ray opens its own folder to everybody, so it gets one inside a private one.


def processes_in(folder: str) -> list[psutil.Process]:
    """Ray's processes name its folder in their arguments, or descend from one that does."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if any(os.path.join(folder, INNER) in word for word in process.cmdline()):
                found += [process, *process.children(recursive=True)]
    return found


def clear(folder: str, processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
            if process.status() != psutil.STATUS_ZOMBIE:
                process.wait(0.1)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.read()
    clear(sys.argv[1], processes_in(sys.argv[1]))
