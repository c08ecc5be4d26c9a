"""Rank 0's small server: the operator reads the progress document, and the other ranks leave their pulse."""

import hmac
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from grpo_api.reports import PROGRESS_PATH, PULSE_PATH, Pulse
from grpo_trainer.runtime.progress import Reporter

_MAX_PULSE_BYTES = 16384


def serve(
    reporter: Reporter, address: tuple[str, int], world_size: int, token: str | None
) -> ThreadingHTTPServer:
    """Anyone may read. Only a caller with the `token` may write, and with None nobody may."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def _answer(self, status: int, body: bytes = b"") -> None:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self) -> None:
            if self.path == PROGRESS_PATH:
                self._answer(200, reporter.report().model_dump_json(exclude_none=True).encode())
            else:
                self._answer(404)

        def _has_token(self) -> bool:
            given = self.headers.get("Authorization", "").encode(errors="replace")
            return token is not None and hmac.compare_digest(given, f"Bearer {token}".encode())

        def do_POST(self) -> None:
            try:
                size = min(max(int(self.headers.get("Content-Length", "0")), 0), _MAX_PULSE_BYTES)
                body = self.rfile.read(size)
                if not self._has_token():
                    self._answer(401)
                    return
                pulse = Pulse.model_validate_json(body)
            except ValueError:
                self._answer(400)
                return
            if is_known := self.path == PULSE_PATH and pulse.rank < world_size:
                reporter.hear(pulse)
            self._answer(200 if is_known else 404)

        def log_message(self, format: str, *args: Any) -> None:
            """A line for each poll would drown the training log."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        request_queue_size = 1024

    server = Server(address, Handler)
    threading.Thread(target=server.serve_forever, name="progress", daemon=True).start()
    return server
