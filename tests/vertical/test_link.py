import dataclasses
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedpriv.deployment.certificates import issue, make_authority
from fedpriv.errors import FedprivError
from fedpriv.vertical import link as links
from tests.vertical.parties import credentials, linked


def meet(first, second, before=lambda address: None):
    """Each end's link, or its error as text."""
    listener = links.listen("127.0.0.1", 0)
    address = listener.getsockname()
    with ThreadPoolExecutor(2) as pool:
        ends = [pool.submit(links.accept, listener, first, 1, print)]
        before(address)
        ends.append(pool.submit(links.connect, address, second, 1))
    return [str(end.exception()) if end.exception() else end.result() for end in ends]


def test_threads_send_large_messages_both_ways_at_once():
    ends, content = linked(), os.urandom(3_000_000)

    def talk(task):
        link, name = ends[task % 2], f"thread {task // 2}"
        for size in (0, 1, len(content), 70_000):
            link.send(name, content[:size])
        return [link.receive(name) for _ in range(4)]

    with ThreadPoolExecutor(6) as pool:
        for received in pool.map(talk, range(6)):
            assert received == [b"", content[:1], content, content[:70_000]]
        list(pool.map(links.Link.close, ends))
    assert 6 * 3_070_000 < ends[0].traffic < 6 * 3_100_000


def test_a_busy_peer_is_not_taken_for_a_silent_one():
    first, second = linked(timeout=1)
    time.sleep(1.5)
    second.send("late", b"x")
    assert first.receive("late") == b"x"


def test_a_peer_that_fails_is_reported_after_its_last_messages():
    first, second = linked()
    second.send("hello", b"x")
    second.close(failed=True)
    assert first.receive("hello") == b"x"
    with pytest.raises(FedprivError, match="b stopped the job"):
        first.close()


def test_an_absent_peer_is_an_error_at_either_end(tmp_path):
    with socket.socket() as deaf, pytest.raises(FedprivError, match="a did not answer"):
        deaf.bind(("127.0.0.1", 0))
        links.connect(deaf.getsockname(), credentials(tmp_path, "b", "a"), 0.3)
    with pytest.raises(FedprivError, match="b did not connect within"):
        links.accept(links.listen("127.0.0.1", 0), credentials(tmp_path, "a", "b"), 0.3, print)


def test_a_wrong_certificate_at_either_end_is_named_at_both(tmp_path):
    first, second = meet(credentials(tmp_path, "a", "b"), credentials(tmp_path, "c", "a"))
    assert "peer's certificate is refused" in first and "refused our certificate" in second
    first, second = meet(credentials(tmp_path, "c", "b"), credentials(tmp_path, "b", "a"))
    assert "refused our certificate" in first and "peer's certificate is refused" in second


def test_a_refusal_is_heard_even_if_the_peer_has_hung_up_by_then(tmp_path, monkeypatch):
    flush = links.Link._flush

    def late_at_the_caller(link):
        time.sleep(0 if link._tls.server_side else 0.03)
        flush(link)

    monkeypatch.setattr(links.Link, "_flush", late_at_the_caller)
    _, second = meet(credentials(tmp_path, "a", "b"), credentials(tmp_path, "c", "a"))
    assert "refused our certificate" in second


def test_only_the_pinned_certificate_passes_and_not_its_authority_s_others(tmp_path):
    authority = make_authority("a company")
    for name in ("b", "sibling"):
        identity = issue(authority, ["b"], client=True)
        identity.save(tmp_path / f"{name}.pem", tmp_path / f"{name}.key")
    chain = tmp_path / "chain.pem"
    chain.write_bytes((tmp_path / "b.pem").read_bytes() + authority.certificate_pem)
    first = dataclasses.replace(credentials(tmp_path, "a", "b"), peer_certificate=chain)
    assert "certificate is refused" in meet(first, credentials(tmp_path, "sibling", "a"))[0]
    assert [end.peer_name for end in meet(first, credentials(tmp_path, "b", "a"))] == ["b", "a"]


def test_a_plaintext_visitor_is_turned_away_and_the_peer_still_gets_in(tmp_path):
    def visit(address):
        with socket.create_connection(address) as wire:
            wire.sendall(b"GET / HTTP/1.1\r\n\r\n")

    first, second = meet(credentials(tmp_path, "a", "b"), credentials(tmp_path, "b", "a"), visit)
    first.send("hello", b"x")
    assert second.receive("hello") == b"x"
