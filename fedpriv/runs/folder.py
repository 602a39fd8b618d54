"""The run folder. Its files are written whole or not at all, and no run overwrites another."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedpriv.errors import FedprivError

EXPERIMENT_FILE = "experiment.toml"
RESULT_FILE = "result.json"
REPORT_FILE = "report.html"
CHECKPOINT_FILE = "checkpoint.safetensors"
MODEL_FOLDER = "model"
LOCK_FILE = ".lock"
PARTIAL = ".partial-"


def check_unused(out: str | os.PathLike[str] | None) -> None:
    """Refuse `out` before any slow work, unless it is new or empty."""
    if out is None:
        return
    path = Path(out).expanduser()
    if path.exists() and (not path.is_dir() or any(p.name != LOCK_FILE for p in path.iterdir())):
        unfinished = (path / CHECKPOINT_FILE).exists() and not (path / RESULT_FILE).exists()
        advice = f", or go on with `fedpriv resume {path}`" if unfinished else ""
        raise FedprivError(f"{path} is in use, and a run overwrites nothing. Name another{advice}.")


def create_folder(out: str | os.PathLike[str] | None, name: str) -> Path:
    """Make `out`, or else a new folder under `runs/` named for the time and the job."""
    check_unused(out)
    try:
        if out is not None:
            path = Path(out).expanduser().absolute()
            path.mkdir(parents=True, exist_ok=True)
            return path
        stem = f"{datetime.now():%Y%m%d-%H%M%S}-{name}"
        Path("runs").mkdir(exist_ok=True)
        for number in count(1):
            path = Path("runs", stem if number == 1 else f"{stem}-{number}").absolute()
            try:
                path.mkdir()
            except FileExistsError:
                continue
            break
        return path
    except OSError as error:
        raise FedprivError(f"Cannot make {error.filename}: {error.strerror}.") from error


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold a run folder against a second process, and clear what a killed one left half done."""
    lock = FileLock(folder / LOCK_FILE, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise FedprivError(f"Another process is running in {folder}.") from None
    try:
        for leftover in folder.glob(f"{PARTIAL}*"):
            shutil.rmtree(leftover)
        yield
    finally:
        lock.release()


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which takes the place of `path` once whole."""
    try:
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            yield draft
            for written in (draft, *draft.rglob("*")):
                _sync(written)
            if draft.is_dir() and path.is_dir():
                path.rename(Path(scratch, "replaced"))
            draft.replace(path)
        _sync(path.parent)
    except OSError as error:
        raise FedprivError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_whole(path: Path, content: str | bytes, *, private: bool = False) -> None:
    with staged(path) as draft:
        draft.touch(0o600 if private else 0o666)
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    write_whole(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
