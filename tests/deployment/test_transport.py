"""The gate, the grid and the link, over real TLS, with sites in threads that only echo."""

import gzip
import itertools
import logging
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import psutil
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common.serde import message_to_proto
from flwr.proto.fleet_pb2 import PushMessagesRequest

from fedpriv.deployment.certificates import make_authority, new_key, tls_context
from fedpriv.deployment.coordinator import Coordinator
from fedpriv.deployment.federation import Application, public_pem
from fedpriv.deployment.gate import listening
from fedpriv.deployment.grid import FleetGrid
from fedpriv.deployment.link import Link
from fedpriv.deployment.messages import LOST
from fedpriv.errors import FedprivError
from fedpriv.flower.internals import PULL, PUSH, stamp, to_bytes
from tests.deployment.loopback import Proxy, free_port, wait_until


def echo(message):
    return to_bytes(message.content)


class Network:
    def __init__(self, folder, stack):
        self.coordinator = Coordinator.create(folder, "127.0.0.1", free_port(), "127.0.0.1")
        self.port, self.stack = self.coordinator.settings.port, stack
        self.keys = {name: new_key() for name in "ab"}
        self.coordinator.admit(
            [
                Application(
                    name=name, node_key=public_pem(key.public_key()), mask_key=secrets.token_hex(32)
                )
                for name, key in self.keys.items()
            ]
        )
        self.pool = stack.enter_context(ThreadPoolExecutor(4))
        self.server = stack.enter_context(ExitStack())

    def start(self, patience=60):
        self.server.close()
        self.grid = FleetGrid(self.coordinator.node_keys, patience)
        self.server.enter_context(
            listening(self.grid, self.coordinator.tls(), "127.0.0.1", self.port)
        )

    def link(self, name="a"):
        link = Link(self.coordinator.federation(), self.keys[name])
        self.server.callback(link.stop)
        return link

    def connect(self, name="a", answer=echo):
        served = self.pool.submit(self.link(name).serve, answer)
        wait_until(lambda: self.node(name) in self.grid.get_node_ids())
        return served

    def node(self, name="a"):
        return next(site.node for site in self.grid.sites() if site.name == name)

    def message(self, name="a", text="hello"):
        return Message(RecordDict({"c": ConfigRecord({"text": text})}), self.node(name), "query")

    def ask(self, name="a", text="hello"):
        (reply,) = self.grid.send_and_receive([self.message(name, text)], timeout=60)
        return reply


@pytest.fixture
def network(tmp_path):
    with ExitStack() as stack:
        network = Network(tmp_path / "server", stack)
        network.start()
        yield network


def test_each_site_answers_its_own_instructions_in_order(network):
    seen = []
    network.connect("a", lambda message: seen.append(message.content["c"]["text"]) or echo(message))
    network.connect("b")
    sent = [network.message(name, f"{name}{number}") for number in range(3) for name in "ab"]
    replies = network.grid.send_and_receive(sent, timeout=60)
    texts = {reply.metadata.reply_to_message_id: reply.content["c"]["text"] for reply in replies}
    assert texts == {message.metadata.message_id: message.content["c"]["text"] for message in sent}
    assert seen == ["a0", "a1", "a2"]
    state = network.grid.superlink.app.state.linkstate_factory.state()
    assert (state.num_message_ins(), state.num_message_res(), len(state.object_store)) == (0, 0, 0)


def test_a_100_mb_model_gets_there_and_back(network):
    network.connect()
    weights = np.arange(25_000_000, dtype=np.int32)
    content = RecordDict({"model": ArrayRecord({"weights": Array(weights)})})
    (reply,) = network.grid.send_and_receive([Message(content, network.node(), "train")])
    assert np.array_equal(reply.content["model"]["weights"].numpy(), weights)


def test_only_the_fleet_calls_are_reachable_and_only_on_one_port(network):
    ports = {c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"}
    others = [path for path in network.grid.superlink.app.openapi()["paths"] if path != PULL]
    assert "/v1/control/start-run" in others
    link = network.link()
    link.fleet.activate()
    passed = []
    for path in [*others, "/docs", f"{PULL}/../../control/list-runs", f"{PULL}/", f"/{PULL}x"]:
        try:
            link.fleet._call(path, PushMessagesRequest())
        except Exception as error:
            if str(error) == "HTTP 404":
                continue
        passed.append(path.removeprefix("/v1/fleet/"))
    assert sorted(passed) == ["activate-node", "push-messages", "send-node-heartbeat"]
    network.server.close()
    after = {c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"}
    assert ports - after == {network.port}


def test_there_is_no_plain_http(network):
    with pytest.raises(httpx.TransportError):
        httpx.post(f"http://127.0.0.1:{network.port}{PULL}", trust_env=False)


def test_an_unknown_key_is_refused(network):
    with pytest.raises(FedprivError, match="never admitted"):
        Link(network.coordinator.federation(), new_key()).serve(echo)


def test_a_public_key_without_its_private_half_is_refused(network):
    link = network.link()
    link.fleet._key = new_key()
    with pytest.raises(FedprivError, match="signature"):
        link.serve(echo)
    assert network.grid.get_node_ids() == []


def test_a_site_removed_during_a_run_is_turned_away_and_its_round_ends(network):
    release = threading.Event()
    served = network.connect(answer=lambda message: release.wait(60) and echo(message))
    threading.Timer(0.2, network.coordinator.remove, ["a"]).start()
    assert network.ask().error.reason == "a was removed."
    release.set()
    with pytest.raises(FedprivError, match="was removed"):
        served.result(60)


@pytest.mark.parametrize("wrong", ["authority", "address"])
def test_a_site_refuses_a_wrong_certificate(network, wrong):
    changes = {
        "authority": make_authority("another").certificate_pem.decode(),
        "address": f"https://localhost:{network.port}",
    }
    federation = network.coordinator.federation().model_copy(update={wrong: changes[wrong]})
    with pytest.raises(FedprivError, match="certificate"):
        Link(federation, network.keys["a"]).serve(echo)


def test_a_site_comes_back_by_itself_to_a_restarted_server_with_a_new_certificate(network):
    link = Link(network.coordinator.federation(), network.keys["a"])
    network.pool.submit(link.serve, echo)
    try:
        assert network.grid.is_online(
            wait_until(lambda: network.grid.get_node_ids() and network.grid.sites()[0])
        )
        old = (network.coordinator.folder / "server.pem").read_bytes()
        network.coordinator.renew()
        assert (network.coordinator.folder / "server.pem").read_bytes() != old
        network.start()
        wait_until(network.grid.get_node_ids)
        assert network.ask().content["c"]["text"] == "hello"
    finally:
        link.stop()


def test_a_request_lost_on_a_cut_link_is_delivered_again_through_the_proxy(network, monkeypatch):
    with Proxy(network.port) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        calls = []

        def cut_once(message):
            if not calls:
                proxy.cut()
                threading.Timer(0.3, proxy.mend).start()
            calls.append(message.metadata.message_id)
            return echo(message)

        network.connect(answer=cut_once)
        assert network.ask(text="in confidence").content["c"]["text"] == "in confidence"
    assert len(calls) == 2
    assert proxy.requests[0] == f"CONNECT 127.0.0.1:{network.port} HTTP/1.1"
    assert b"in confidence" not in proxy.carried


def test_a_site_outlives_a_response_that_is_no_message(network):
    link, junk = network.link(), [b"\xff\xff", b"\x12\x00"]
    post = link.fleet._post
    link.fleet._post = lambda *call: junk.pop() if junk and call[0] == PULL else post(*call)
    network.pool.submit(link.serve, echo)
    wait_until(lambda: not junk)
    assert network.ask().content["c"]["text"] == "hello"


def test_a_silent_site_is_given_up_on(network):
    network.start(patience=0.5)
    network.link().fleet.activate()
    reply = network.ask()
    assert (reply.error.code, reply.error.reason) == (LOST, "a was silent for 0.5 s.")
    assert network.grid.get_node_ids() == []


def test_a_site_that_a_request_crashes_every_time_is_given_up_on(network):
    fleet = network.link().fleet
    ids = network.grid.push_messages([network.message(), network.message(text="next")])
    texts = []
    for _ in range(9):
        fleet.activate()
        texts.append(fleet.pull().content["c"]["text"])
    assert texts == ["hello"] * 8 + ["next"]
    assert "never answered" in network.grid.pull_messages(ids)[0].error.reason


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (lambda: b"", "cannot be read"),
        (lambda: b"\x12\x05\x0a\x03\x0a\x01x", "cannot be read"),
        (lambda: to_bytes(RecordDict({"c": ConfigRecord({"x": bytes(2**26)})})), "too large"),
    ],
    ids=["empty", "a record of no kind", "oversized"],
)
def test_a_faulty_reply_fails_that_request_alone(network, body, fault):
    answers = iter([lambda message: body(), echo])
    network.connect(answer=lambda message: next(answers)(message))
    assert fault in network.ask().error.reason
    assert network.ask().content["c"]["text"] == "hello"


def test_a_large_body_is_not_read_from_somebody_who_cannot_sign(network):
    link, sent = network.link(), []
    link.fleet._post = lambda path, headers, body: sent.append(headers) or b""
    link.fleet.heartbeat()
    tls = tls_context(server=False, authority=network.coordinator.folder / "authority.pem")
    headers = sent[0] | {"flwr-timestamp": "forged"}
    url = f"https://127.0.0.1:{network.port}{PUSH}"
    response = httpx.post(url, headers=headers, content=bytes(5000), verify=tls, trust_env=False)
    assert response.status_code == 413


def test_a_site_can_neither_instruct_another_nor_answer_for_it(network):
    first, second = network.link("a").fleet, network.link("b").fleet
    first.activate()
    second.activate()
    real = network.message("b", "real")
    ids = network.grid.push_messages([real])
    second.pull()
    for forged in (network.message("b", "forged"), Message(RecordDict(), reply_to=real)):
        stamp(forged, secrets.token_hex(32))
        request = PushMessagesRequest(node=first._node, messages_list=[message_to_proto(forged)])
        request.message_object_trees.add(object_id=forged.metadata.message_id)
        first._call(PUSH, request)
    state = network.grid.superlink.app.state.linkstate_factory.state()
    assert (state.num_message_ins(), state.num_message_res()) == (1, 0)
    assert network.grid.pull_messages(ids) == []


def test_no_signature_is_logged(network, caplog):
    caplog.set_level(logging.INFO)
    link, signatures = network.link(), []
    post = link.fleet._post
    link.fleet._post = lambda *call: signatures.append(call[1]["flwr-signature"]) or post(*call)
    network.pool.submit(link.serve, echo)
    wait_until(network.grid.get_node_ids)
    network.ask()
    assert "Connected to" in caplog.text
    assert not any(signature in caplog.text for signature in signatures)


def test_a_site_neither_unpacks_a_servers_answer_nor_reads_it_without_end(tmp_path, monkeypatch):
    packed = gzip.compress(bytes(10**6))
    bodies = iter([[packed], itertools.repeat(packed)])

    def answer(request):
        return httpx.Response(200, headers={"content-encoding": "gzip"}, content=iter(next(bodies)))

    link = Link(Coordinator.create(tmp_path / "server", "127.0.0.1").federation(), new_key())
    link._client = httpx.Client(base_url="https://127.0.0.1", transport=httpx.MockTransport(answer))
    monkeypatch.setattr("fedpriv.deployment.link._LARGEST_BODY", 10**5)
    assert link._post(PULL, {}, b"") == packed
    with pytest.raises(Exception, match="over 2 GB"):
        link._post(PULL, {}, b"")
