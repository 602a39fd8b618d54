"""The coordinator's Grid: what each site has been asked, and whether it is still there."""

import math
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from flwr.app import Error, Message

from fedpriv.deployment.messages import LOST
from fedpriv.flower.internals import BaseGrid, SuperLink, stamp

_MOST_DELIVERIES = 8  # of one instruction, so that a site which it crashes is given up on
_REPLY_ALLOWANCE = 2**26  # bytes, beyond what the arrays of the instruction account for
_ROSTER_SECONDS = 0.5


@dataclass
class Seat:
    """What the coordinator knows of one site."""

    name: str
    key: bytes
    node: int
    heard_at: float = -math.inf
    asked: list[Message] = field(default_factory=list)
    deliveries: int = 0  # of the first instruction in `asked`
    benched: bool = False  # it has failed or refused since it last connected


class FleetGrid(BaseGrid):
    """Every instruction gets exactly one reply: the site's, or an error in its place.

    `admitted` gives the sites' public keys by name, and is asked again as the run goes on. A site
    is lost after `patience` seconds of silence. Until then it is asked again whenever it returns.
    """

    def __init__(self, admitted: Callable[[], Mapping[str, bytes]], patience: float) -> None:
        self.superlink = SuperLink()
        super().__init__(self.superlink.run_id)
        self.wake: Callable[[int], None] = lambda node: None
        self.closed = False
        self._admitted = admitted
        self._patience = patience
        self._read_at = -math.inf
        self._sites: dict[bytes, Seat] = {}
        self._replies: dict[str, Message] = {}
        self._changed = threading.Condition()

    def sites(self) -> list[Seat]:
        with self._changed:
            if time.monotonic() - self._read_at > _ROSTER_SECONDS:
                self._follow_roster()
            return sorted(self._sites.values(), key=lambda site: site.name)

    def is_online(self, site: Seat) -> bool:
        return time.monotonic() - site.heard_at < self._patience

    def get_node_ids(self) -> list[int]:
        return [site.node for site in self.sites() if self.is_online(site)]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        with self._changed:
            sites = {site.node: site for site in self.sites()}
            for message in messages:
                ids.append(stamp(message, secrets.token_hex(32)))
                if site := sites.get(message.metadata.dst_node_id):
                    site.asked.append(message)
                    self.wake(site.node)
                else:
                    self._replies[ids[-1]] = Message(
                        Error(LOST, "The site was removed."), reply_to=message
                    )
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Waits briefly for a reply, so that callers need not poll fast to be quick."""
        wanted = list(message_ids)
        with self._changed:
            for site in self.sites():
                while site.asked and not self.is_online(site):
                    self.give_up(site, f"was silent for {self._patience:g} s")
            self._changed.wait_for(lambda: self._replies.keys() & wanted, timeout=0.25)
            return [self._replies.pop(id_) for id_ in wanted if id_ in self._replies]

    def worded(self, site: Seat, error: Error) -> Error:
        return error

    # The gate calls the rest, mostly from its own thread.

    def site_with(self, key: bytes) -> Seat | None:
        return next((site for site in self.sites() if site.key == key), None)

    def close(self) -> None:
        """Ends the pulls that are being held."""
        with self._changed:
            self.closed = True
            for site in self._sites.values():
                self.wake(site.node)
            self.wake = lambda node: None

    def hear(self, site: Seat, *, anew: bool) -> None:
        site.heard_at = time.monotonic()
        if anew:
            site.benched = False
            self.superlink.deactivate(site.node)

    def offer(self, site: Seat) -> None:
        """A site pulls only when idle, so it has lost any instruction that it has not answered."""
        with self._changed:
            if site.deliveries >= _MOST_DELIVERIES:
                self.give_up(site, f"took one request {_MOST_DELIVERIES} times and never answered")
            if site.asked:
                site.deliveries += 1
                self.superlink.offer(site.asked[0])

    def open_id(self, site: Seat) -> str | None:
        with self._changed:
            return site.asked[0].metadata.message_id if site.asked else None

    def reply_limit(self, site: Seat) -> int:
        """The most bytes that a reply may have. Masked values take twice a float32's."""
        with self._changed:
            records = site.asked[0].content.array_records.values() if site.asked else ()
            return _REPLY_ALLOWANCE + 2 * sum(record.count_bytes() for record in records)

    def give_up(self, site: Seat, why: str) -> None:
        self.settle(site, self.open_id(site), why)

    def settle(self, site: Seat, instruction_id: str | None, otherwise: str) -> None:
        """Closes the site's open instruction with the reply that the SuperLink holds, if any."""
        with self._changed:
            if instruction_id is None or instruction_id != self.open_id(site):
                return
            instruction, site.deliveries = site.asked.pop(0), 0
            reply = self.superlink.close(instruction_id)
            if reply is None:
                site.benched = self.is_online(site)
                reply = Message(Error(LOST, f"{site.name} {otherwise}."), reply_to=instruction)
            else:
                # Rebuilt, so that nothing but the body is of the site's choosing.
                body = self.worded(site, reply.error) if reply.has_error() else reply.content
                reply = Message(body, reply_to=instruction)
            self._replies[instruction_id] = reply
            self._changed.notify_all()

    def _follow_roster(self) -> None:
        admitted = {key: name for name, key in self._admitted().items()}
        self._read_at = time.monotonic()
        for key in self._sites.keys() - admitted.keys():
            site = self._sites.pop(key)
            while site.asked:
                self.give_up(site, "was removed")
            self.superlink.unregister(site.node)
            self.wake(site.node)  # so that its next call comes, and is turned away, now
        for key in admitted.keys() - self._sites.keys():
            self._sites[key] = Seat(admitted[key], key, self.superlink.register(key))
