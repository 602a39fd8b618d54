"""Both ends of a link, as threads of one process."""

import importlib.util
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fedpriv.vertical import link as links
from fedpriv.vertical.keys import make_keys

needs_spu = pytest.mark.skipif(
    importlib.util.find_spec("spu") is None, reason="the vertical extra is not installed"
)


def credentials(folder, own, peer):
    for name in (own, peer):
        if not (folder / f"{name}.pem").exists():
            make_keys(name, folder)
    files = folder / f"{own}.pem", folder / f"{own}.key", folder / f"{peer}.pem"
    return links.Credentials(*files, peer)


def linked(timeout=30):
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(1) as pool:
        first, second = credentials(Path(name), "a", "b"), credentials(Path(name), "b", "a")
        listener = links.listen("127.0.0.1", 0)
        calling = pool.submit(links.connect, listener.getsockname(), second, timeout)
        return links.accept(listener, first, timeout, print), calling.result()


def together(work, *arguments):
    """Each party's result of `work(session, *arguments)`."""
    from fedpriv.vertical.engine import Session

    def party(rank, link):
        try:
            return work(Session(link, rank, print), *arguments)
        except BaseException:
            link.close(failed=True)
            raise

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(party, (0, 1), linked()))
