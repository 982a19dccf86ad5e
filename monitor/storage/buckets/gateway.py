"""Objects served on loopback, for `tensorstore`, which insists on doing its own reading.

Its own bucket drivers have other rules for credentials, know no Azure, and cannot be tied to an ETag. Its HTTP driver
and this server give it the same pinned, counted reads as every other reader has.
"""

import os
import re
import secrets
import threading
from collections.abc import Iterable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import unquote

from monitor.errors import UserError
from monitor.storage.buckets.bucket import bucket_of
from monitor.storage.paths import PinnedUrl

_HOST = "127.0.0.1"
_RANGE = re.compile(r"bytes=(\d*)-(\d*)")


class Gateway(ThreadingHTTPServer):
    """Serves only the given objects of one folder, and only to a client that knows its random address."""

    request_queue_size = 128

    def __init__(self, folder: str, objects: Iterable[PinnedUrl]) -> None:
        super().__init__((_HOST, 0), _Handler)
        self.address, self.root = f"http://{_HOST}:{self.server_port}", f"/{secrets.token_hex(16)}/"
        self.objects = {self.root + url.removeprefix(f"{folder}/"): url for url in objects}
        self.error: UserError | None = None
        """Why a read failed. The client learns only that it did."""
        exempt = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
        if _HOST not in exempt and exempt != "*" and any(name.lower().endswith("_proxy") for name in os.environ):
            os.environ["no_proxy"] = f"{exempt},{_HOST}".lstrip(",")  # libcurl would send loopback to the proxy too
        threading.Thread(target=self.serve_forever, args=(0.02,), name="gateway", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Gateway

    def do_GET(self) -> None:
        if (url := self.server.objects.get(re.sub("/+", "/", unquote(self.path)))) is None:
            return self.send_error(404)
        start, stop = 0, url.size
        if wanted := _RANGE.fullmatch(self.headers.get("Range", "")):
            start = int(wanted[1]) if wanted[1] else max(url.size - int(wanted[2]), 0)
            stop = min(int(wanted[2]) + 1, stop) if wanted[1] and wanted[2] else stop
            if start >= stop:
                return self.send_error(416)
        try:
            content = bucket_of(url).read(url, start, stop) if stop and self.command == "GET" else memoryview(b"")
        except UserError as error:
            self.server.error = error
            return self.send_error(403)  # a status that tensorstore does not try again
        self.send_response(206 if wanted else 200)
        self.send_header("ETag", f'"{url.etag}"')
        self.send_header("Content-Length", str(stop - start))
        if wanted:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{url.size}")
        self.end_headers()
        self.wfile.write(content)
        return None

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """The address is a secret."""
