"""Serving the page to this computer alone.

No address is ever made into a path. Any site that the user has open can send requests here, so each must show that it
comes from our own page.
"""

import hashlib
import json
import re
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from threading import Lock
from typing import Any

from macsplat_ns.errors import InputError
from macsplat_ns.viewer.edits import save_crop, save_path
from macsplat_ns.viewer.packing import Packing
from macsplat_ns.viewer.page import served_page
from macsplat_ns.viewer.scene import PHOTO_TYPES, Scene

LOOPBACK = "127.0.0.1"
OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)  # any port, for SSH tunnels
MAX_REQUEST_BYTES = 16_000_000
SAVERS = {"/crop": save_crop, "/path": save_path}
HEADERS = {
    "Cache-Control": "no-store",  # another splat may be at this address next
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Server(ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True

    def __init__(self, scene: Scene, port: int) -> None:
        """If the port is taken, another is chosen."""
        if not 0 <= port <= 65535:
            raise InputError(f"--port must be from 0 to 65535, not {port}.")
        self.scene, self.packing, self.saving = scene, Packing(scene.rows), Lock()
        self.splat_id = _compute_splat_id(scene.splat)
        self.blocks = {f"/blocks/{index}": index for index in range(self.packing.block_count)}
        self.photos = {f"/photos/{index}": each.photo for index, each in enumerate(scene.viewpoints) if each.photo}
        try:
            super().__init__((LOOPBACK, port), Handler)
        except OSError:
            super().__init__((LOOPBACK, 0), Handler)

    @property
    def address(self) -> str:
        return f"http://{LOOPBACK}:{self.server_address[1]}"

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # as when a tab is closed
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    server: Server  # pyright: ignore[reportIncompatibleVariableOverride]

    def do_GET(self) -> None:
        server, path = self.server, self.path.partition("?")[0]
        is_followed_link = path == "/" and self.headers["Sec-Fetch-Dest"] == "document"
        is_own = self.headers["Sec-Fetch-Site"] in (None, "none", "same-origin")
        if not (self._has_own_host() and (is_own or is_followed_link)):
            self.send_error(HTTPStatus.FORBIDDEN)
        elif path == "/":
            self._send(served_page(server.scene, server.packing, server.splat_id), "text/html; charset=utf-8")
        elif conflict := self._find_conflict(accesses_directory=path in server.photos):
            self._send_json({"message": conflict}, HTTPStatus.CONFLICT)
        elif path in server.blocks:
            self._send(server.packing.block(server.blocks[path]), "application/octet-stream")
        elif (photo := server.photos.get(path)) and photo.is_file() and photo.resolve() == photo:
            self._send(photo.read_bytes(), PHOTO_TYPES[photo.suffix.lower()])
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def do_POST(self) -> None:
        if not (self._has_own_host() and self.headers["Origin"] == f"http://{self.headers['Host']}"):
            return self.send_error(HTTPStatus.FORBIDDEN)
        if self.path not in SAVERS:
            return self.send_error(HTTPStatus.NOT_FOUND)
        status = HTTPStatus.BAD_REQUEST
        try:
            if not 0 <= (length := int(self.headers["Content-Length"])) <= MAX_REQUEST_BYTES:
                raise ValueError(f"it has more than {MAX_REQUEST_BYTES:,} bytes")
            request = json.loads(self.rfile.read(length))
            if conflict := self._find_conflict(accesses_directory=True):
                return self._send_json({"message": conflict}, HTTPStatus.CONFLICT)
            with self.server.saving:
                answer = SAVERS[self.path](self.server.scene, request)
            status = HTTPStatus.OK
        except (InputError, OSError) as error:
            answer = {"message": str(error)}
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            answer = {"message": f"The request cannot be read: {error}."}
        self._send_json(answer, status)

    def log_message(self, format: str, *args: Any) -> None:
        """The terminal is the user's."""

    def _has_own_host(self) -> bool:
        """A site can point its own name at this computer, and then counts as our origin."""
        return bool(OWN_HOST.fullmatch(self.headers["Host"] or ""))

    def _find_conflict(self, accesses_directory: bool) -> str | None:
        """Return an error message unless the page, the server and, if accessed, the directory have the same splat."""
        server = self.server
        if self.headers["Splat-Id"] != server.splat_id:
            return "This tab shows a different splat than the viewer now serves. Reload it, or view its splat again."
        if accesses_directory and _compute_splat_id(server.scene.splat) != server.splat_id:
            return f"{server.scene.splat} has changed since the viewer started. Run mac-splat view again."
        return None

    def _send_json(self, document: dict[str, str], status: HTTPStatus) -> None:
        self._send(json.dumps(document).encode(), "application/json", status)

    def _send(self, body: bytes, kind: str, status: HTTPStatus = HTTPStatus.OK) -> None:
        self.send_response(status)
        for name, value in (HEADERS | {"Content-Type": kind, "Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def _compute_splat_id(path: Path) -> str:
    """Identify this version of the file. The ID survives a restart of the server, so an open tab keeps its edits."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return hashlib.sha256(repr((path, status.st_size, status.st_mtime_ns)).encode()).hexdigest()
