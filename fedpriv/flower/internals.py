"""Every Flower name that Flower does not promise to keep. Check here first after an upgrade."""

import secrets
import time
from collections.abc import Iterable

from flwr.app import Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity


def act_as_server(run_id: int = 1) -> None:
    """Lets this process make instructions with `Message(...)`. Replies need no such step."""
    TaskIdentity.run_id = run_id
    TaskIdentity.task_id = 1
    TaskIdentity.node_id = SUPERLINK_NODE_ID


def stamp(message: Message, message_id: str | None = None) -> str:
    """Gives a message its id, which the reply carries as `reply_to_message_id`."""
    message_id = message_id or secrets.token_hex(16)
    message.metadata.__dict__["_message_id"] = message_id
    return message_id


class BaseGrid(Grid):
    """A Grid outside Flower's own processes. Subclasses list nodes, push and pull."""

    def __init__(self, run_id: int = 1) -> None:
        self.set_run(Run.create_empty(run_id))

    def set_run(self, run: Run) -> None:
        self._run = run
        act_as_server(run.run_id)

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        waiting = set(self.push_messages(messages))
        started = time.monotonic()
        replies: list[Message] = []
        while waiting and (timeout is None or time.monotonic() - started < timeout):
            arrived = list(self.pull_messages(sorted(waiting)))
            waiting -= {reply.metadata.reply_to_message_id for reply in arrived}
            replies += arrived
            if not arrived:
                time.sleep(0.002)
        return replies
