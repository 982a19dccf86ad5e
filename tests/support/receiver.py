"""A receiver of notifications on loopback."""

import json
import threading
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DRIP = "drip"


class Receiver(ThreadingHTTPServer):
    """`taken` holds the JSON bodies by path. `answer(path, body)` gives an HTTP status, or DRIP for no end."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.taken, self.closing = defaultdict(list), threading.Event()
        self.answer = lambda path, body: 200
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.answer(self.path, body)
        if status == DRIP:
            with suppress(OSError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\nX: ")
                while not self.server.closing.wait(0.05):
                    self.wfile.write(b"a")
            return
        if status == 200:
            self.server.taken[self.path].append(body)
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass
