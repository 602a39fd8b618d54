"""What the Grid needs of its workers, and the ones that need no other process."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

WORTH_STARTING_SECONDS = 20.0


@dataclass
class Call:
    """A method of the host. Its first argument is messages, and its second the clients' states."""

    method: str
    arguments: tuple[Any, ...]
    tries: int = 0


class Workers(Protocol):
    def open(self, host: Any) -> None:
        """Serve this host from now on."""

    def ready(self) -> list[int]:
        """The numbers of the workers that can take a call."""

    def submit(self, worker: int, call: Call) -> None: ...

    def finished(self, timeout: float | None) -> list[tuple[Any, Any]]:
        """The result and the states of each call that has ended, waiting for one."""


class InProcess:
    """Runs each call at once, where a debugger can follow it."""

    def __init__(self) -> None:
        self._done: deque[tuple[Any, Any]] = deque()

    def open(self, host: Any) -> None:
        self._host = host

    def ready(self) -> list[int]:
        return [0]

    def submit(self, worker: int, call: Call) -> None:
        self._done.append((getattr(self._host, call.method)(*call.arguments), call.arguments[1]))

    def finished(self, timeout: float | None) -> list[tuple[Any, Any]]:
        return [self._done.popleft() for _ in range(len(self._done))]


class LateWorkers:
    """Serves a light job in this process, and turns to Ray only if enough of it is left.

    Ray's workers take some seconds to start, which is many rounds of a small model.
    """

    def __init__(self, start: Callable[[], Workers], rounds: int) -> None:
        self._start, self._calls_left = start, rounds
        self._local = InProcess()
        self._current: Workers = self._local
        self._pace: float | None = None
        self._idle = True

    def open(self, host: Any) -> None:
        self._host = host
        self._current.open(host)

    def ready(self) -> list[int]:
        # The first call also fills caches, so the quickest one tells the pace.
        long_to_go = (self._pace or 0) * self._calls_left > WORTH_STARTING_SECONDS
        if long_to_go and self._idle and self._current is self._local:
            self._current = self._start()
            self._current.open(self._host)
        return self._current.ready()

    def submit(self, worker: int, call: Call) -> None:
        started, self._idle = time.monotonic(), False
        self._current.submit(worker, call)
        self._pace = min(time.monotonic() - started, self._pace or math.inf)
        self._calls_left -= 1

    def finished(self, timeout: float | None) -> list[tuple[Any, Any]]:
        self._idle = True
        return self._current.finished(timeout)
