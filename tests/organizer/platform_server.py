"""Loopback servers that answer as Codabench's API and its file storage do."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from mumu.bundle.archive import zip_bytes

TOKEN = "5f0c1d2e3a4b"
DROP, CUT = "drop the connection", "send half"


def row(number, **changes):
    answers = {"team_name": f"Équipe {number}", "codabench_username": f"user{number}", "affiliation": "Lab"}
    return {
        "id": number,
        "pk": number,
        "owner": f"user{number}",
        "phase": 7,
        "phase_name": "Private test",
        "filename": "../submission.zip",
        "created_when": "2027-03-01T12:00:00.250000Z",
        "status": "Finished",
        "parent": None,
        "is_soft_deleted": False,
        "scores": [{"id": 1, "index": 0, "score": "17.3409000000", "column_key": "final"}],
        "fact_sheet_answers": answers,
    } | changes


def content_of(number):
    return zip_bytes({"predictions.json": str(number).encode()})


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        address = urlsplit(self.path)
        self.server.requests.append((self.path, self.headers.get("Authorization")))
        waiting = self.server.faults.get(address.path)
        fault = waiting.pop(0) if waiting else None
        if fault == DROP:
            return
        status, answer, headers = (
            fault if isinstance(fault, tuple) else self.server.answer(address, self.headers, body)
        )
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == CUT else data)

    do_POST = do_GET

    def log_message(self, *_):
        pass


class Storage(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.faults = {}
        """For a path, what its next requests get: DROP, CUT or (status, body, headers)."""

    def answer(self, address, headers, body):
        # A signed link is refused when it comes with other credentials.
        if address.query != "Signature=secret" or "Authorization" in headers:
            return 403, b"<Error/>", {}
        return 200, content_of(int(re.search(r"\d+", address.path)[0])), {}


class Api(Storage):
    def __init__(self, storage):
        super().__init__()
        self.storage = storage
        self.rows = [row(number) for number in (3, 2, 1)]
        self.page_size = None
        self.reruns = {}

    def answer(self, address, headers, body):
        if address.path == "/api/api-token-auth/":
            known = json.loads(body) == {"username": "organizer", "password": "pass word"}
            return (200, {"token": TOKEN}, {}) if known else (400, {"non_field_errors": ["No."]}, {})
        if headers.get("Authorization") != f"Token {TOKEN}":
            return 403, {"detail": "Invalid token."}, {}
        if address.path == "/api/competitions/5/":
            return 200, {"id": 5, "phases": [{"id": 7, "name": "Private test", "status": "Current"}]}, {}
        if found := re.fullmatch(r"/api/submissions/(\d+)/get_details/", address.path):
            link = f"{self.storage.url}/{self.reruns.get(int(found[1]), found[1])}.zip?Signature=secret"
            return 200, {"logs": [], "data_file": link}, {}
        if address.path == "/api/submissions/":
            return self._list(dict(parse_qsl(address.query)))
        return 404, {"detail": "Not found."}, {}

    def _list(self, query):
        if query["phase"] not in ("7", "8"):
            return 400, {"phase": ["Select a valid choice."]}, {}
        rows = [found for found in self.rows if found["phase"] == int(query["phase"])]
        if self.page_size is None:
            return 200, rows, {}
        page = int(query.get("page", 1))
        end = page * self.page_size
        # Behind a proxy, the link can name another server.
        link = f"{self.storage.url}/api/submissions/?page={page + 1}&phase=7" if end < len(rows) else None
        return 200, {"count": len(rows), "next": link, "results": rows[end - self.page_size : end]}, {}


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
