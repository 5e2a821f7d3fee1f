"""Loopback servers that answer as Codabench's API and its file storage do.

test_codabench_journey.py plays one story on these and on a real server, which keeps them true.
"""

import email.utils
import io
import itertools
import json
import re
import secrets
import tempfile
import threading
import time
import zipfile
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qsl, urlsplit

import yaml

from mumu.bundle.manifest import PHASE_FILES, TASK_FILES, folder_entries
from mumu_scoring.codabench import score_job
from mumu_scoring.common.errors import MumuError
from tests.organizer.helpers import zip_bytes

PASSWORD = "pass word"
TOKEN = "tokenorganizer"
DROP, CUT, LOSE_ANSWER = "drop the connection", "send half", "do it, then drop the connection"
BUCKET = "private"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        address = urlsplit(self.path)
        self.server.requests.append((self.command, self.path, self.headers.get("Authorization")))
        waiting = self.server.faults.get(address.path)
        fault = waiting.pop(0) if waiting else None
        if fault == DROP:
            return
        status, answer, headers = (
            fault
            if isinstance(fault, tuple)
            else self.server.answer(self.command, address, self.headers, body)
        )
        if fault == LOSE_ANSWER:
            return
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == CUT else data)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.faults = {}
        """For a path, what its next requests get: DROP, CUT, LOSE_ANSWER or (status, body, headers)."""


class Storage(_Server):
    def __init__(self):
        super().__init__()
        self.objects = {}
        """For a path, its bytes and when they were written."""

    def path_of(self, name):
        """Codabench signs links for what follows the bucket's name."""
        return f"/{BUCKET}/{name.split(BUCKET)[-1]}"

    def link(self, name):
        return f"{self.url}{self.path_of(name)}?Signature=secret"

    def answer(self, method, address, headers, body):
        # A signed link is refused when it comes with other credentials.
        if address.query != "Signature=secret" or "Authorization" in headers:
            return 403, b"<Error/>", {}
        if method == "PUT":
            self.objects[address.path] = body, time.time()
            return 200, b"", {}
        if address.path not in self.objects:
            return 404, b"<Error/>", {}
        content, written = self.objects[address.path]
        return 200, content, {"Last-Modified": email.utils.formatdate(written, usegmt=True)}


def stored_name(folder, name, when):
    stem, suffix = PurePosixPath(name).stem, PurePosixPath(name).suffix
    day = datetime.fromtimestamp(when, UTC).date()
    return f"{folder}/{day}-{int(when)}/{secrets.token_hex(6)}/{stem[:35]}{suffix}"


def _unzip(content, folder):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        archive.extractall(folder)


class Api(_Server):
    """Holds one competition. It enforces neither dates nor caps."""

    def __init__(self, storage):
        super().__init__()
        self.storage, self.ids = storage, itertools.count(100)
        self.competition = {
            "id": 5,
            "secret_key": "key",
            "published": False,
            "phases": [],
            "whitelist_emails": [],
        }
        self.data, self.tasks, self.rows, self.participants = {}, {}, {}, {}
        self.page_size = None

    def answer(self, method, address, headers, body):
        user = headers.get("Authorization", "").removeprefix("Token token")
        if not user.isalpha() and "Authorization" in headers:
            return 403, {"detail": "Invalid token."}, {}
        for name, handler in vars(Api).items():
            route = handler.__doc__ if name.startswith("on_") else None
            if match := route and re.fullmatch(route, f"{method} {address.path}"):
                request = json.loads(body or "{}") | dict(parse_qsl(address.query))
                reply = handler(
                    self, user, request, *(int(g) if g.isdecimal() else g for g in match.groups())
                )
                return reply if isinstance(reply, tuple) else (200, reply or {}, {})
        return 404, {"detail": "Not found."}, {}

    def add_data(self, kind, name, content=None, *, when=None, **fields):
        """With `content`, the server itself stores the file, under its whole name."""
        key, when = secrets.token_hex(16), when or time.time()
        name = stored_name("dataset", name, when)
        self.data[key] = {"id": next(self.ids), "key": key, "type": kind, "file": name, **fields}
        if content is not None:
            self.storage.objects[f"/{BUCKET}/{name}"] = content, when
        return key

    def content(self, key):
        return self.storage.objects[self.storage.path_of(self.data[key]["file"])][0]

    def add_row(self, number, owner, phase, key, when, **changes):
        self.rows[number] = {
            "id": number,
            "owner": owner,
            "phase": phase,
            "data": key,
            "filename": PurePosixPath(self.data[key]["file"]).name,
            "created_when": datetime.fromtimestamp(when, UTC).isoformat(),
            "output": stored_name("prediction_result", "prediction_result.zip", when),
            "status": "Finished",
            "parent": None,
            "is_soft_deleted": False,
            "on_leaderboard": False,
            "scores": [],
            "logs": [],
        } | changes
        return self.rows[number]

    def on_login(self, user, request):
        "POST /api/api-token-auth/"
        return {"token": f"token{request['username']}"} if request["password"] == PASSWORD else (400, {}, {})

    def on_profile(self, user, request):
        "GET /api/my_profile/"
        return {"username": user}

    def on_new_data(self, user, request):
        "POST /api/datasets/"
        name, description = request["request_sassy_file_name"], request.get("description")
        key = self.add_data(request["type"], name, description=description)
        return 201, {"key": key, "sassy_url": self.storage.link(self.data[key]["file"])}, {}

    def on_completed(self, user, request, key):
        r"PUT /api/datasets/completed/(\w+)/"
        if self.data[key]["type"] != "competition_bundle":
            return {"key": key}
        with zipfile.ZipFile(io.BytesIO(self.content(key))) as bundle:
            self._unpack(bundle, yaml.safe_load(bundle.read("competition.yaml")))
        return {"status_id": 1}

    def _unpack(self, bundle, manifest):
        def data_sets(entry, roles):
            keys = {}
            for role in entry.keys() & roles:
                files = {
                    name: bundle.read(info) for name, info in folder_entries(bundle, entry[role]).items()
                }
                name = f"{PurePosixPath(entry[role]).name}.zip"
                keys[role] = self.add_data(role, name, zip_bytes(files), was_created_by_competition=True)
            return keys

        for phase, task in zip(manifest["phases"], manifest["tasks"], strict=True):
            number = next(self.ids)
            self.tasks[number] = data_sets(task, TASK_FILES)
            self.competition["phases"].append(
                phase
                | {"id": number, "start": f"{phase['start']}Z", "end": f"{phase['end']}Z"}
                | {"max_submissions_per_person": phase["max_submissions"]}
                | dict.fromkeys(PHASE_FILES)
                | data_sets(phase, PHASE_FILES)
            )
        pages = [{"title": p["title"], "content": bundle.read(p["file"]).decode()} for p in manifest["pages"]]
        self._change({"pages": pages, "leaderboards": manifest["leaderboards"]})
        self.competition |= {
            "terms": bundle.read(manifest["terms"]).decode(),
            "docker_image": manifest["docker_image"],
        }

    def _change(self, request):
        for phase, change in zip(self.competition["phases"], request.pop("phases", ()), strict=False):
            phase |= change | {role: change[role] and change[role]["value"] for role in PHASE_FILES}
        boards, stored = (
            request.get("leaderboards", []),
            {p["id"]: p for p in self.competition.get("pages", ())},
        )
        for entry in [*request.get("pages", ()), *boards, *(c for board in boards for c in board["columns"])]:
            entry |= stored.get(entry.get("id"), {"id": next(self.ids)}) | entry
        self.competition |= request

    def on_creation(self, user, request):
        "GET /api/competitions/1/creation_status/"
        return {"status": "Finished", "resulting_competition": 5}

    def on_competition(self, user, request):
        "GET /api/competitions/5/"
        if not (user == "organizer" or self.competition["published"] or request.get("secret_key") == "key"):
            return 404, {}, {}
        phases = []
        for phase in self.competition["phases"]:
            # Every visitor gets the keys of all data sets.
            files = [self.data[key] for key in self.tasks.get(phase["id"], {}).values() if key]
            task = {"id": phase["id"], "key": "task", "public_datasets": files}
            phases.append(
                phase | {"tasks": [task]} | {role: self.data.get(phase.get(role)) for role in PHASE_FILES}
            )
        return self.competition | {"phases": phases} | ({} if user == "organizer" else {"secret_key": None})

    def on_change(self, user, request):
        "PATCH /api/competitions/5/"
        return self._change(request) if "whitelist_emails" in request else (500, b"", {})

    def on_task(self, user, request, number):
        r"PATCH /api/tasks/(\d+)/"
        self.tasks[number] = {role: request.get(role) for role in TASK_FILES}

    def on_download(self, user, request, key):
        r"GET /datasets/download/(\w+)/"
        return (
            (302, b"", {"Location": self.storage.link(self.data[key]["file"])})
            if key in self.data
            else (404, b"", {})
        )

    def on_delete_data(self, user, request, number):
        r"DELETE /api/datasets/(\d+)/"
        self.data = {key: data for key, data in self.data.items() if data["id"] != number}
        return 204, b"", {}

    def on_register(self, user, request):
        "POST /api/competitions/5/register/"
        number = next(self.ids)
        self.participants[number] = {"id": number, "username": user, "status": "pending"}

    def on_participants(self, user, request):
        "GET /api/participants/"
        return 200, list(self.participants.values()), {}

    def on_participant(self, user, request, number):
        r"PATCH /api/participants/(\d+)/"
        if self.participants[number]["status"] == request["status"]:
            return 400, {"error": "Status is already set"}, {}
        self.participants[number] |= request
        return None

    def on_submit(self, user, request):
        "POST /api/submissions/"
        chosen = {key: request[key] for key in request.keys() & {"created_when", "fact_sheet_answers"}}
        row = self.add_row(next(self.ids), user, request["phase"], request["data"], time.time(), **chosen)
        with tempfile.TemporaryDirectory() as scratch:
            job = Path(scratch)
            try:
                _unzip(self.content(row["data"]), job / "input/res")
                _unzip(self.content(self.tasks[row["phase"]]["reference_data"]), job / "input/ref")
                score_job(job / "input", job / "output", 600)
                scores = json.loads((job / "output/scores.json").read_bytes())
            except (KeyError, MumuError) as error:
                log = self.add_data("log", "scoring_stderr.txt", str(error).encode())
                link = self.storage.link(self.data[log]["file"])
                row |= {"status": "Failed", "logs": [{"name": "scoring_stderr", "data_file": link}]}
                scores = {}
        row["scores"] = [
            {"id": next(self.ids), "column_key": column["key"], "score": f"{scores[column['key']]:.10f}"}
            for column in self.competition["leaderboards"][0]["columns"]
            if column["key"] in scores
        ]
        return 201, {"id": row["id"]}, {}

    def on_list(self, user, request):
        "GET /api/submissions/"
        if int(request["phase"]) not in [phase["id"] for phase in self.competition["phases"]]:
            return 400, {"phase": ["Select a valid choice."]}, {}
        rows = [row for row in reversed(self.rows.values()) if row["phase"] == int(request["phase"])]
        if self.page_size is None:
            return 200, rows, {}
        page = int(request.get("page", 1))
        end = page * self.page_size
        # Behind a proxy, the link can name another server.
        link = f"{self.storage.url}/api/submissions/?page={page + 1}&phase=7" if end < len(rows) else None
        return {"count": len(rows), "next": link, "results": rows[end - self.page_size : end]}

    def on_row(self, user, request, number):
        r"GET /api/submissions/(\d+)/"
        return self.rows[number]

    def on_delete_row(self, user, request, number):
        r"DELETE /api/submissions/(\d+)/"
        del self.rows[number]
        return 204, b"", {}

    def on_details(self, user, request, number):
        r"GET /api/submissions/(\d+)/get_details/"
        row, link = self.rows[number], self.storage.link
        upload = link(self.data[row["data"]]["file"])
        return {"logs": row["logs"], "data_file": upload, "prediction_result": link(row["output"])}

    def on_score(self, user, request, number):
        r"PATCH /api/submission_scores/(\d+)/"
        next(score for row in self.rows.values() for score in row["scores"] if score["id"] == number).update(
            request
        )

    def on_place(self, user, request, method, number):
        r"(POST|DELETE) /api/submissions/(\d+)/submission_leaderboard_connection/"
        if self.competition["leaderboards"][0]["submission_rule"] != "Add_And_Delete":
            return 403, {}, {}
        chosen = self.rows[number]
        for row in self.rows.values():
            if method == "POST" and (row["owner"], row["phase"]) == (chosen["owner"], chosen["phase"]):
                row["on_leaderboard"] = False
        chosen["on_leaderboard"] = method == "POST"
        return None

    def on_leaderboard(self, user, request, phase):
        r"GET /api/phases/(\d+)/get_leaderboard/"
        return {
            "submissions": [
                row for row in self.rows.values() if row["phase"] == phase and row["on_leaderboard"]
            ]
        }


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
