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
    """Ray's daemons name its folder in their arguments, and its agents keep their logs there."""
    found, inner = [], os.path.join(folder, INNER)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            if words and words[0].startswith("ray::"):
                words = [file.path for file in process.open_files()]
            if any(inner in word for word in words):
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
