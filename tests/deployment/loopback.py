"""Stand-ins for what lies between sites and a coordinator, all on 127.0.0.1."""

import socket
import socketserver
import threading
import time
from contextlib import suppress


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


class Proxy(socketserver.ThreadingTCPServer):
    """An HTTPS proxy that leads to one local port, and whose link can be cut."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.port, self.is_cut, self.requests, self.carried = port, False, [], bytearray()
        self._open = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def cut(self):
        self.is_cut = True
        while self._open:
            with suppress(OSError):
                self._open.pop().shutdown(socket.SHUT_RDWR)

    def mend(self):
        self.is_cut = False

    def server_close(self):
        self.shutdown()
        self.cut()
        super().server_close()

    def finish_request(self, site, address):
        if self.is_cut:
            return
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as server:
            self._open += [site, server]
            self.requests.append(site.recv(4096).split(b"\r\n")[0].decode())
            site.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=self._carry, args=(server, site), daemon=True).start()
            self._carry(site, server)

    def _carry(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self.carried += data
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
