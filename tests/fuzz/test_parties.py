"""A vertical party's messages, as the other reads them. SPU and its own messages are left out."""

import functools
import io
import json
import shutil
import threading
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np

from fedpriv.errors import FedprivError
from fedpriv.vertical import link as links
from fedpriv.vertical.holding import Holding
from fedpriv.vertical.job import job_from
from fedpriv.vertical.messages import Request
from tests.fuzz.cases import fuzz, mangled, mutated
from tests.vertical.parties import needs_spu

NAMES = [
    "hello",
    "hash key",
    "matched",
    "width",
    "rows",
    "run",
    "masked",
    "open",
    "metrics",
    "model",
]


class Mirror(links.Link):
    """A peer that says what it was told, and harms the messages of one name."""

    peer_name = "b"
    traffic = 0

    def __init__(self, luck):
        self.luck, self.harmed, self.told = luck, luck.choice([*NAMES, None]), {}

    def send(self, name, content=b""):
        self.told[name] = content

    def receive(self, name):
        own = {"metrics": b'{"auc": 0.5, "loss": 0.7}', "model": b'{"b": {"offset": 0.0}}'}
        content = (self.told | own | {"open": bytes(8)})[name]
        if name != self.harmed:
            return content
        if name in ("masked", "open") or self.luck.random() < 0.3:
            return mangled(content, self.luck)
        return json.dumps(mutated(json.loads(content), self.luck)).encode()


@needs_spu
def test_a_peers_message_is_used_or_refused_and_never_reaches_the_terminal_raw(
    tmp_path, monkeypatch
):
    import jax

    from fedpriv.vertical import engine, intersection, protocol

    shape_of = functools.cache(lambda function, *types: jax.eval_shape(function, *types).shape)

    class Lane:
        def __init__(self, *_, **__):
            self.as_share = self.as_public = self.as_private = lambda *_: None

        def run(self, function, types, _):
            return np.zeros(shape_of(function, *types), np.int64)

    def match_all(*_):
        shutil.copy(tmp_path / "own.csv", tmp_path / "both.csv")

    monkeypatch.setattr(engine, "_Lane", Lane)
    monkeypatch.setattr(intersection.psi, "psi_execute", match_all)
    monkeypatch.setattr(intersection, "_remove_trace", lambda _: None)
    parties = {"first.name": "a", "second.name": "b", "second.label": "y", "address": "localhost:1"}
    job = job_from(parties | {"open": "model", "training.epochs": 1})
    holding = Holding([str(n) for n in range(100)], {"x": np.arange(100.0)}, None)
    request, context = Request(job, 0, holding, None, 0), SimpleNamespace(barrier=int, spawn=int)

    def read(luck):
        link = Mirror(luck)
        session = SimpleNamespace(link=link, rank=0, context=context)
        try:
            protocol.agree(link, request)
            trained = protocol.train(session, request, tmp_path, lambda _: None)
        except FedprivError as error:
            assert str(error).isprintable()
            raise
        json.dumps([trained.metrics, trained.opened], allow_nan=False, ensure_ascii=False).encode()
        assert all(type(count) is int for count in trained.row_counts)
        assert trained.opened["a"]["columns"].keys() == {"x"}

    fuzz(read, 60)


def test_any_bytes_on_the_link_end_as_messages_or_a_lost_peer():
    frames = [(b"hello", b"{}"), (b"link:alive", b""), (b"masked", bytes(40)), (b"link:done", b"")]
    honest = b"".join(links._HEADER.pack(len(n), len(c)) + n + c for n, c in frames)

    def read(luck):
        link = object.__new__(links.Link)
        link.peer_name, link._tls = "b", io.BytesIO(mangled(honest, luck))
        link._tls_lock, link._arrived = threading.Lock(), threading.Condition()
        link._inbox = defaultdict(deque)
        link._read_messages()
        assert link._lost
        link.receive("hello")

    fuzz(read, 300)
