"""How close `mumu qa run` comes to the ideal rate against a server that takes a fixed time for each reply.

The questions are generated, and the server is a stand-in on loopback. The peer is a plain thread pool around
the openai client, which stores and grades nothing.
"""

import argparse
import asyncio
import json
import multiprocessing
import re
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.measure import Measurement, measure_process, print_table

_BODY = json.dumps({"choices": [{"message": {"role": "assistant", "content": "A"}, "finish_reason": "stop"}]})
_RESPONSE = (
    f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(_BODY)}\r\n\r\n{_BODY}"
)
_PEER = """
import concurrent.futures, json, sys, openai
from mumu_tracks.benchmarks.mmlu_pro import ANSWER_TOOL
url, data, workers = sys.argv[1:]
client = openai.OpenAI(base_url=url, api_key="EMPTY")
def ask(line):
    messages = [{"role": "user", "content": line}]
    return client.chat.completions.create(model="stand-in", messages=messages, tools=[ANSWER_TOOL])
with concurrent.futures.ThreadPoolExecutor(int(workers)) as pool:
    list(pool.map(ask, open(data)))
"""


class DelayServer:
    """Notes when each request came in and when its reply went out."""

    def __init__(self, delay_s: float) -> None:
        self.delay_s = delay_s
        self.spans: list[tuple[float, float]] = []
        loop = asyncio.new_event_loop()
        server = loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024))
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        threading.Thread(target=loop.run_forever, daemon=True).start()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while length := re.search(rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n")):
                await reader.readexactly(int(length[1]))
                began = time.monotonic()
                await asyncio.sleep(self.delay_s)
                writer.write(_RESPONSE.encode())
                self.spans.append((began, time.monotonic()))
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()


def write_questions(path: Path, count: int) -> None:
    with path.open("w") as lines:
        for number in range(count):
            row = {
                "question_id": number,
                "question": f"Generated question {number}. " + "Some words of a usual length. " * 8,
                "options": [f"The text of option {option}" for option in range(10)],
                "answer": "ABCDEFGHIJ"[number % 10],
                "category": f"category {number % 14}",
            }
            lines.write(json.dumps(row) + "\n")


def measure_apart(command: list[object]) -> Measurement:
    """Sampling memory in this process would hold up the server's replies."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_process, command).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=int, default=12032)
    parser.add_argument("--workers", type=int, default=32)
    parser.add_argument("--delay", type=float, default=0.2, help="seconds for each reply")
    options = parser.parse_args()
    server, ideal_s = DelayServer(options.delay), options.questions * options.delay / options.workers
    rows, walls = [], []
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "test.jsonl")
        write_questions(data, options.questions)
        ours = ["-m", "mumu", "qa", "run", "mmlu-pro", "--model", "stand-in", "--api-url", server.url]
        ours += [
            "--api-key",
            "EMPTY",
            "--data",
            data,
            "--workers",
            options.workers,
            "--out",
            Path(scratch, "run"),
        ]
        commands = {
            "mumu qa run": ours,
            "openai in a thread pool": ["-c", _PEER, server.url, data, options.workers],
        }
        for name, command in commands.items():
            server.spans.clear()
            used = measure_apart([sys.executable, *command])
            if len(server.spans) != options.questions:
                sys.exit(f"{name} sent {len(server.spans)} requests for {options.questions} questions.")
            asking_s = server.spans[-1][1] - server.spans[0][0]
            walls.append(used.wall_s)
            figures = f"{used.wall_s:.1f}", f"{used.cpu_s:.1f}", f"{used.peak_gb:.2f}"
            rows.append((name, *figures, f"{ideal_s / asking_s:.1%}", f"{ideal_s / used.wall_s:.1%}"))
    print_table(("Client", "Wall s", "CPU s", "Peak GB", "Of ideal, asking", "Of ideal, whole command"), rows)
    print(f"Ideal: {options.questions / ideal_s:.0f} questions a second.")
    print(f"Our wall time over the peer's: {walls[0] / walls[1]:.2f}")


if __name__ == "__main__":
    main()
