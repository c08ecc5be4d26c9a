"""A way to the tests' S3 server that can be cut, held up, or made to lose an answer."""

import contextlib
import re
import socket
import threading

_REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) (/\S*) HTTP/1\.1\r\n")
_STATUSES = {"busy": b"503 Service Unavailable", "unrouted": b"404 Not Found"}


class Relay:
    """`on_request` gets each request's method and path before the server does, and may block.

    It can return "cut" to close the connection, "busy" or "unrouted" to answer as a proxy does whose
    server is down, or "lose" to pass on no answer.
    """

    def __init__(self, server):
        self._target = ("127.0.0.1", server.port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.env = server.env | {"AWS_ENDPOINT_URL": self.url}
        self.on_request = lambda method, path: None

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, client):
        is_losing = threading.Event()

        def answer():
            with contextlib.suppress(OSError):
                while (data := server.recv(2**20)) and not is_losing.is_set():
                    client.sendall(data)
                client.shutdown(socket.SHUT_RDWR)

        with client, socket.create_connection(self._target) as server, contextlib.suppress(OSError):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=answer, daemon=True).start()
            try:
                while data := client.recv(2**20):
                    request = _REQUEST.match(data)
                    fate = request and self.on_request(request[1].decode(), request[2].decode())
                    if status := _STATUSES.get(fate):
                        client.sendall(
                            b"HTTP/1.1 %s\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % status
                        )
                    if status or fate == "cut":
                        return
                    if fate == "lose":
                        is_losing.set()
                    server.sendall(data)
            finally:
                server.shutdown(socket.SHUT_RDWR)
