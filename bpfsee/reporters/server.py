"""Serves the latest result as Prometheus metrics."""

import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler

from bpfsee.errors import BpfseeError
from bpfsee.quoting import safe
from bpfsee.reporters.messages import tell
from bpfsee.reporters.prometheus import CONTENT_TYPE, Exporter
from bpfsee.results.common import Result

MAX_CLIENTS = 32
CLIENT_TIMEOUT = 10


class _Handler(BaseHTTPRequestHandler):
    server: "_Server"
    timeout = CLIENT_TIMEOUT

    def do_GET(self) -> None:
        if self.path.partition("?")[0] not in ("/", "/metrics"):
            self.send_error(404, "The metrics are at /metrics")
            return
        page = self.server.page
        self.send_response(200)
        self.send_header("Content-Type", CONTENT_TYPE)
        self.send_header("Content-Length", str(len(page)))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(page)

    def log_message(self, format: str, *args: object) -> None:
        """Scrapes aren't news, and stderr may be the traced program's."""


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    page = b""

    def __init__(self, host: str, port: int) -> None:
        choices = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        self.address_family = min(family for family, *_ in choices)  # IPv4 first
        super().__init__((host, port), _Handler)
        self._threads_before = threading.active_count()

    def verify_request(self, request: object, client_address: object) -> bool:
        return threading.active_count() - self._threads_before < MAX_CLIENTS

    def handle_error(self, request: object, client_address: object) -> None:
        """A client that hangs up is its own problem."""


class MetricsServer:
    """Takes the port at once. Its thread starts with the first result, after any fork."""

    def __init__(self, host: str, port: int) -> None:
        shown = safe(f"[{host}]" if ":" in host else host)
        try:
            self._server = _Server(host, port)
        except (OSError, UnicodeError) as error:
            reason = error.strerror if isinstance(error, OSError) else "not a host name"
            raise BpfseeError(
                f"can't listen on {shown}:{port}: {reason}. Give --listen another address."
            ) from None
        self._exporter = Exporter()
        self._thread: threading.Thread | None = None
        port = self._server.socket.getsockname()[1]
        tell(f"metrics at http://{shown}:{port}/metrics")

    def publish(self, result: Result) -> None:
        self._server.page = self._exporter.render(result)
        if self._thread is None:
            self._thread = threading.Thread(target=self._server.serve_forever, daemon=True)
            self._thread.start()

    def close(self) -> None:
        if self._thread:
            self._server.socket.shutdown(socket.SHUT_RDWR)  # wakes the thread from its poll
            self._server.shutdown()
        self._server.server_close()
