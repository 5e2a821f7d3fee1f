"""Stand-ins for a model and for a server, and small files of records."""

import json
import socket
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from mumu_tracks import SAMPLES, ModelInfo, Reply


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").split("\n") if line]


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def sample_rows(name):
    return read_lines(SAMPLES / f"{name}.jsonl")


def mmlu_rows(count):
    """The text of question n is `Q<n>.`, and its right answer is the letter n modulo 4."""
    options = ["w", "x", "y", "z"]
    return [
        {
            "question_id": n,
            "question": f"Q{n}.",
            "options": options,
            "answer": "ABCD"[n % 4],
            "category": "law",
        }
        for n in range(count)
    ]


class ScriptedModel:
    """Answers with `respond(prompt)`, and keeps the prompts."""

    workers = 1
    calls_tools = True

    def __init__(self, respond, name="scripted"):
        self.info = ModelInfo(name, "script")
        self.respond = respond if callable(respond) else lambda prompt: respond
        self.prompts = []

    def ask(self, prompt, generation):
        self.prompts.append(prompt)
        reply = self.respond(prompt)
        return Reply(reply) if isinstance(reply, str) else reply


def completion(text=None, finish_reason="stop", **message):
    return 200, {"choices": [{"message": {"content": text, **message}, "finish_reason": finish_reason}]}, {}


DROP = None


class ChatServer(ThreadingHTTPServer):
    """`respond(text, tries)` gives (status, body, headers), or DROP to close the connection."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, respond):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond, self.requests, self.tries, self.lock = respond, [], Counter(), threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = body["messages"][0]["content"]
        text = text if isinstance(text, str) else "".join(part.get("text", "") for part in text)
        with self.server.lock:
            self.server.requests.append({"body": body, "headers": self.headers, "path": self.path})
            self.server.tries[text] += 1
            tries = self.server.tries[text]
        response = self.server.respond(text, tries)
        if response is DROP:
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)
            return
        status, content, headers = response
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)
        self.close_connection = "Content-Length" in headers

    def log_message(self, *arguments):
        pass


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        threading.Event().wait(0.02)
