"""A party's child process. SPU prints to the standard descriptors and can abort, so it runs here.

Its argument is a private scratch folder. It reads a request from its parent on standard input,
and writes back news and one outcome.
"""

import contextlib
import os
import pickle
import shutil
import socket
import sys
import threading
import traceback
from pathlib import Path
from typing import NoReturn

from fedpriv.errors import FedprivError
from fedpriv.vertical import link as links
from fedpriv.vertical.messages import News, Request, Scored, Trained
from fedpriv.vertical.processes import require_spu


class _Worker:
    def __init__(self) -> None:
        self._scratch = Path(sys.argv[1])
        self._parent = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._lock = threading.RLock()
        self._link: links.Link | None = None

    def run(self) -> NoReturn:
        try:
            request = pickle.load(sys.stdin.buffer)
            threading.Thread(target=self._leave_with_parent, daemon=True).start()
            self._tell(self._work(request))
        except FedprivError as error:
            self._fail(error)
        except Exception as error:
            traceback.print_exc()
            cause = str(error).partition("Stacktrace")[0].strip()[:500]
            self._fail(FedprivError(f"Secure computation failed: {type(error).__name__}: {cause}"))
        self._leave()

    def _work(self, request: Request) -> Trained | Scored:
        require_spu()
        from fedpriv.vertical import protocol
        from fedpriv.vertical.engine import Session

        credentials, timeout = request.credentials, request.job.timeout
        if isinstance(request.endpoint, int):
            listener = socket.socket(fileno=request.endpoint)
            self._link = links.accept(listener, credentials, timeout, self._tell)
        else:
            self._link = links.connect(request.endpoint, credentials, timeout)
        protocol.agree(self._link, request)
        session = Session(self._link, request.rank, self._fail)
        outcome: Trained | Scored
        if request.share:
            outcome = protocol.predict(session, request, request.share, self._scratch, self._tell)
        else:
            outcome = protocol.train(session, request, self._scratch, self._tell)
        self._link.close()
        return outcome

    def _tell(self, event: News | Trained | Scored | FedprivError) -> None:
        with self._lock, contextlib.suppress(BrokenPipeError):
            pickle.dump(event, self._parent)
            self._parent.flush()

    def _fail(self, error: FedprivError) -> NoReturn:
        with self._lock:  # Kept to the end: of several threads that fail, only one speaks.
            self._tell(error)
            if self._link:
                with contextlib.suppress(FedprivError):
                    self._link.close(failed=True)
            self._leave()

    def _leave_with_parent(self) -> None:
        os.read(0, 1)  # It returns when the parent has gone, however that happened.
        self._leave()

    def _leave(self) -> NoReturn:
        shutil.rmtree(self._scratch, ignore_errors=True)
        os._exit(0)  # SPU's destructors would wait for the peer.


if __name__ == "__main__":
    _Worker().run()
