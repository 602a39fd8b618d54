"""Start each party's child process, show how far it is, and leave nothing of it behind."""

import contextlib
import importlib.metadata
import os
import pickle
import queue
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from fedpriv.errors import FedprivError
from fedpriv.runs.progress import Progress
from fedpriv.vertical.messages import News, Request, Status, Step

SPU_VERSION = "0.10.0.dev20251211"
# Enough for an environment that only runs the child process, which needs no torch.
PARTY_REQUIREMENTS = (
    f"spu=={SPU_VERSION}",
    "cryptography",
    "filelock",
    "pydantic",
    "rich",
    "safetensors",
    "tomli-w",
)

Events = queue.SimpleQueue[tuple[int, Any]]


def require_spu() -> None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if importlib.metadata.version("spu") == SPU_VERSION:
            return
    running = f"{sys.version_info[0]}.{sys.version_info[1]}"
    where = "" if running == "3.11" else f"This is Python {running}. In a Python 3.11 environment, "
    raise FedprivError(
        f"Vertical jobs need spu {SPU_VERSION}, which exists for Python 3.11 only. "
        f'{where or "To install it, "}run `pip install ".[vertical]"` in fedpriv\'s source folder.'
    )


def run_parties(
    requests: Sequence[Request], progress: Progress, python: str | os.PathLike[str] | None = None
) -> list[Any]:
    """Each request's outcome. The first failure is raised, and ends the other parties too."""
    events: Events = queue.SimpleQueue()
    outcomes: dict[int, Any] = {}
    shown: set[News] = set()
    with contextlib.ExitStack() as running:
        children = [
            running.enter_context(_child(request, python or sys.executable, events))
            for request in requests
        ]
        while len(outcomes) < len(requests):
            rank, event = events.get()
            if isinstance(event, FedprivError):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    children[rank - requests[0].rank].wait(2)  # It is telling the peer.
                raise event
            if not isinstance(event, News):
                outcomes[rank] = event
            elif event not in shown:  # Both parties of a simulation say much the same.
                shown.add(event)
                _show(event, progress)
    return [outcomes[request.rank] for request in requests]


def _show(news: News, progress: Progress) -> None:
    if isinstance(news, Step):
        progress.round({"round": news.done}, news.total, "step")
    elif isinstance(news, Status):
        progress.status(news.text)
    else:
        progress.note(news)


@contextlib.contextmanager
def _child(
    request: Request, python: str | os.PathLike[str], events: Events
) -> Iterator[subprocess.Popen[bytes]]:
    # SPU's set intersection hands its paths to a shell, unquoted.
    plain = re.fullmatch(r"[\w/.-]+", os.path.realpath(tempfile.gettempdir()), re.ASCII)
    with contextlib.ExitStack() as cleanup:
        scratch = tempfile.mkdtemp(prefix="fedpriv-", dir=None if plain else "/tmp")
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        log = cleanup.enter_context(tempfile.TemporaryFile(dir=scratch))
        try:
            process = subprocess.Popen(
                [os.path.abspath(python), "-m", "fedpriv.vertical.worker", scratch],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=scratch,
                env=os.environ | {"TMPDIR": scratch, "JAX_PLATFORMS": "cpu"},
                pass_fds=[request.endpoint] if isinstance(request.endpoint, int) else [],
                start_new_session=True,  # Ctrl-C is for the parent to handle.
            )
        except OSError as error:
            raise FedprivError(f"Cannot run {Path(python)}: {error.strerror}.") from None
        relay = threading.Thread(target=_relay, args=(request, process, log, events), daemon=True)
        relay.start()
        try:
            yield process
        finally:
            process.kill()
            relay.join()
            process.communicate()  # It closes the pipes, broken or not, and reaps the child.


def _relay(
    request: Request, process: subprocess.Popen[bytes], log: IO[bytes], events: Events
) -> None:
    assert process.stdin and process.stdout
    try:
        # Pickle is safe here: the pipe joins two processes of one party.
        pickle.dump(request, process.stdin)
        process.stdin.flush()
        while isinstance(event := pickle.load(process.stdout), News):
            events.put((request.rank, event))
    except (OSError, EOFError, pickle.UnpicklingError):
        status = process.wait()
        log.seek(0)
        last_words = log.read().decode(errors="replace").strip()[-1000:]
        name = request.job.parties[request.rank].name
        event = FedprivError(f"The process of {name} ended with status {status}. {last_words}")
    events.put((request.rank, event))
