"""Every Flower name that Flower does not promise to keep. Check here first after an upgrade."""

import base64
import datetime
import os
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Error, Message, RecordDict
from flwr.common import serde, serde_utils
from flwr.common.constant import (
    HEARTBEAT_MAX_INTERVAL,
    NOOP_ACCOUNT_NAME,
    NOOP_FLWR_AID,
    SUPERLINK_NODE_ID,
    TIMESTAMP_HEADER,
    TIMESTAMP_TOLERANCE,
)
from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2, node_pb2
from flwr.serverapp import Grid
from flwr.supercore.constant import (
    FLEET_HTTP_PUBLIC_KEY_HEADER,
    FLEET_HTTP_SIGNATURE_HEADER,
    NOOP_FEDERATION_ID,
    TaskType,
)
from flwr.supercore.primitives import asymmetric
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

# The calls of the Fleet API that a site makes. Fetching a code bundle is not one of them.
ACTIVATE = "/v1/fleet/activate-node"
HEARTBEAT = "/v1/fleet/send-node-heartbeat"
PULL = "/v1/fleet/pull-messages"
PUSH = "/v1/fleet/push-messages"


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


def to_bytes(body: RecordDict | Error) -> bytes:
    """A message's content or error, without the metadata that differs between deliveries."""
    if isinstance(body, Error):
        proto = message_pb2.Message(error=serde_utils.error_to_proto(body))
    else:
        proto = message_pb2.Message(content=serde.recorddict_to_proto(body))
    return bytes(proto.SerializeToString())


class SuperLink:
    """Flower's SuperLink as an ASGI app in this process, with node authentication and one run.

    Messages carry their content with them. Flower's own clients move each record and array
    through the object store, at one signed HTTP call apiece.
    """

    def __init__(self) -> None:
        from flwr.superlink.main import create_app  # a second of imports that sites do not need

        os.environ.pop("FLWR_DATABASE", None)  # its state must be in memory
        self.app = create_app()
        self.app.state.enable_supernode_auth = True
        self._state = state = self.app.state.linkstate_factory.state()
        self.run_id: int = state.create_run(
            None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
        )
        task = state.get_run_info(run_ids=[self.run_id])[0].primary_task_id
        state.claim_task(task)
        state.activate_task(task)
        state.task_token_store.clear()  # or the run would end after a minute with no heartbeat

    def register(self, public_key: bytes) -> int:
        self._state.node_public_key_to_node_id.pop(public_key, None)  # it may have been removed
        return int(self._state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_key, 0))

    def unregister(self, node: int) -> None:
        self._state.delete_node(NOOP_FLWR_AID, node)

    def deactivate(self, node: int) -> None:
        """Flower turns away a node that it believes to be online, as it does after a crash."""
        self._state.deactivate_node(node)

    def offer(self, instruction: Message) -> None:
        """Makes a stamped instruction what its node pulls next, even if it was pulled before."""
        instruction.metadata.delivered_at = ""
        tree = message_pb2.ObjectTree(object_id=instruction.metadata.message_id)
        self._state.object_store.preregister(self.run_id, tree)
        self._state.store_message_ins(instruction)

    def close(self, instruction_id: str) -> Message | None:
        """Forgets an instruction, and returns the reply that it got."""
        reply_id = self._state.message_ins_id_to_message_res_id.get(instruction_id)
        reply: Message | None = self._state.message_res_store.get(reply_id)
        self._state.delete_messages({instruction_id})
        self._state.delete_sessions_in_run(self.run_id)
        for object_id in (instruction_id, reply_id):
            self._state.object_store.delete(object_id)
        return reply

    @staticmethod
    def claimed_key(headers: Mapping[str, str]) -> bytes:
        try:
            return base64.b64decode(headers.get(FLEET_HTTP_PUBLIC_KEY_HEADER, ""))
        except ValueError:
            return b""

    @staticmethod
    def is_signed(headers: Mapping[str, str], public_key: bytes) -> bool:
        """Flower checks this too, but only after it has read the whole body."""
        try:
            signature = base64.b64decode(headers[FLEET_HTTP_SIGNATURE_HEADER])
            signed = headers[TIMESTAMP_HEADER].encode()
        except (KeyError, ValueError):
            return False
        key = asymmetric.bytes_to_public_key(public_key)
        return asymmetric.verify_signature(key, signed, signature)

    @staticmethod
    def answered_id(scope: Mapping[str, Any], node: int) -> str | None:
        """The instruction that a parsed push answers, if it is one reply in the node's own name.

        Flower would also store an instruction, or a reply in another node's name.
        """
        request = scope["state"]["protobuf_request"]
        if len(request.messages_list) != 1:
            return None
        metadata = request.messages_list[0].metadata
        if metadata.src_node_id != node:
            return None
        # Ids of the site's choosing could collide with those of other messages.
        metadata.message_id = secrets.token_hex(32)
        del request.message_object_trees[:]
        request.message_object_trees.add(object_id=metadata.message_id)
        return str(metadata.reply_to_message_id)


class Fleet:
    """A node's side of the Fleet API, over `post(path, headers, body)`."""

    def __init__(
        self, key: ec.EllipticCurvePrivateKey, post: Callable[[str, dict[str, str], bytes], bytes]
    ) -> None:
        self._key = key
        self._public_key = asymmetric.public_key_to_bytes(key.public_key())
        self._post = post
        self._node = node_pb2.Node()

    def activate(self) -> None:
        request = fleet_pb2.ActivateNodeRequest(
            public_key=self._public_key, heartbeat_interval=HEARTBEAT_MAX_INTERVAL
        )
        response = fleet_pb2.ActivateNodeResponse.FromString(self._call(ACTIVATE, request))
        self._node = node_pb2.Node(node_id=response.node_id)

    def heartbeat(self) -> None:
        request = heartbeat_pb2.SendNodeHeartbeatRequest(
            node=self._node, heartbeat_interval=HEARTBEAT_MAX_INTERVAL
        )
        self._call(HEARTBEAT, request)

    def pull(self) -> Message | None:
        body = self._call(PULL, fleet_pb2.PullMessagesRequest(node=self._node))
        pulled = fleet_pb2.PullMessagesResponse.FromString(body).messages_list
        return serde.message_from_proto(pulled[0]) if pulled else None

    def push(self, instruction: Message, body: bytes) -> None:
        """Replies with a body from `to_bytes`."""
        request = fleet_pb2.PushMessagesRequest(node=self._node)
        reply = request.messages_list.add()
        reply.MergeFromString(body)
        metadata = Message(RecordDict(), reply_to=instruction).metadata
        reply.metadata.CopyFrom(serde_utils.metadata_to_proto(metadata))
        self._call(PUSH, request)

    def _call(self, path: str, request: Any) -> bytes:
        # Flower takes a signature from 5 s ahead of its clock to 5 minutes behind. Aiming at the
        # middle allows for a site whose clock is wrong in either direction.
        lead = datetime.timedelta(seconds=TIMESTAMP_TOLERANCE / 2)
        signed = (datetime.datetime.now(datetime.UTC) - lead).isoformat()
        signature = asymmetric.sign_message(self._key, signed.encode())
        headers = {
            "content-type": "application/protobuf",
            TIMESTAMP_HEADER: signed,
            FLEET_HTTP_PUBLIC_KEY_HEADER: base64.b64encode(self._public_key).decode(),
            FLEET_HTTP_SIGNATURE_HEADER: base64.b64encode(signature).decode(),
        }
        return self._post(path, headers, request.SerializeToString())
