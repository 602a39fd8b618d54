"""The run folder. Its files are written whole or not at all, and no run overwrites another."""

import json
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedpriv.errors import FedprivError
from fedpriv.experiment.validation import similar_path

EXPERIMENT_FILE = "experiment.toml"
RESULT_FILE = "result.json"
REPORT_FILE = "report.html"
CHECKPOINT_FILE = "checkpoint.safetensors"
MODEL_FOLDER = "model"
LOCK_FILE = ".lock"
PARTIAL = ".partial-"
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors")


def check_writable(folder: Path) -> None:
    """Refuse, before any slow work, a folder that can neither be written nor made."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise FedprivError(
            f"Cannot write in {folder}: {error.strerror}. Name another place with --out."
        ) from error


def check_unused(out: str | os.PathLike[str] | None) -> None:
    """Refuse `out` before any slow work, unless it is new or empty, and can be written."""
    path = Path("runs" if out is None else out).expanduser()
    named = out is not None and os.path.exists(path)
    if named and (not path.is_dir() or any(entry.name != LOCK_FILE for entry in path.iterdir())):
        advice = f", or go on with `fedpriv resume {path}`" if _is_unfinished(path) else ""
        raise FedprivError(f"{path} is in use, and a run overwrites nothing. Name another{advice}.")
    check_writable(path)


def not_a_run(folder: Path) -> FedprivError:
    """For a folder that lacks what a command needs of a run: what it is instead, and what to do."""
    if not folder.exists():
        return FedprivError(f"There is no folder {folder}.{similar_path(folder)}")
    if not folder.is_dir():
        return FedprivError(f"{folder} is a file. A run folder goes in its place.")
    if _is_unfinished(folder):
        return FedprivError(f"The run has not finished. Go on with `fedpriv resume {folder}`.")
    if inner := [*folder.glob(f"*/{CHECKPOINT_FILE}"), *folder.glob(f"*/{RESULT_FILE}")]:
        latest = max(inner, key=os.path.getmtime).parent
        return FedprivError(f"{folder} is a folder of runs. Name one, such as the last: {latest}.")
    return FedprivError(f"No run began in {folder}. Name the folder that a run has printed.")


@contextmanager
def resumable(folder: Path, command: str, tell: Callable[[str], None]) -> Iterator[None]:
    """After Ctrl-C, says how to go on. Starting anew would spend the budget again."""
    try:
        yield
    except KeyboardInterrupt:
        if _is_unfinished(folder):
            tell(f"Stopped. To go on at no further cost in ε: {command} {shlex.quote(str(folder))}")
        raise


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
                if _WEIGHTS.fullmatch(written.name):  # Their library ignores the umask.
                    written.chmod(written.parent.stat().st_mode & 0o666)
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


def _is_unfinished(folder: Path) -> bool:
    return (folder / CHECKPOINT_FILE).exists() and not (folder / RESULT_FILE).exists()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
