"""A Grid over a plain Flower ClientApp, which knows nothing of fedpriv."""

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedpriv.flower.internals import BaseGrid, stamp


def record(**arrays):
    return ArrayRecord({name: Array(np.asarray(value)) for name, value in arrays.items()})


def values(arrays):
    return {name: array.numpy() for name, array in arrays.items()}


class PlainGrid(BaseGrid):
    """`train(client, arrays, config)` returns the client's arrays and its number of rows."""

    def __init__(self, clients, train):
        super().__init__()
        self.clients, self.asked, self._replies, self._app = clients, [], {}, ClientApp()

        @self._app.train()
        def _(message, context):
            content, client = message.content, context.node_id - 100
            self.asked.append((content["config"]["server-round"], client))
            arrays, rows = train(client, values(content["arrays"]), content["config"])
            report = MetricRecord({"num-examples": rows, "loss": float(client)})
            return Message(RecordDict({"a": record(**arrays), "m": report}), reply_to=message)

        @self._app.evaluate()
        def _(message, context):
            client = context.node_id - 100
            report = MetricRecord({"num-examples": client + 1, "score": float(client)})
            return Message(RecordDict({"m": report}), reply_to=message)

    def get_node_ids(self):
        return range(100, 100 + self.clients)

    def push_messages(self, messages):
        ids = []
        for message in messages:
            ids.append(stamp(message))
            context = Context(1, message.metadata.dst_node_id, {}, RecordDict(), {})
            try:
                self._replies[ids[-1]] = self._app(message, context)
            except Exception as error:
                self._replies[ids[-1]] = Message(Error(0, str(error)), reply_to=message)
        return ids

    def pull_messages(self, message_ids):
        return [self._replies.pop(key) for key in message_ids]
