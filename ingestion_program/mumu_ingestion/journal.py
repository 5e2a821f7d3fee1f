"""The files of a rerun, written as it goes, so that a run that was cut short can resume."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mumu_ingestion.driver import Outcome
from mumu_ingestion.errors import RunError
from mumu_ingestion.profiling import Usage

log = logging.getLogger(__name__)

RERUN_FORMAT = 2
STATE_FILE = "state.json"
ANSWERS_FILE = "answers.jsonl"
RECORD_FILE = "rerun.json"
LOG_FILE = "output.log"
RERUN_FILES = (STATE_FILE, ANSWERS_FILE, RECORD_FILE, LOG_FILE)
_RESTART = "Pass --restart to discard it, or name another --out."


def write_whole(path: Path, value: Any) -> None:
    scratch = path.with_suffix(".partial")
    scratch.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")
    scratch.replace(path)


def stored_identity(folder: Path) -> dict[str, Any]:
    """What the run in a folder was made of, or nothing if there is none."""
    try:
        return dict(json.loads((folder / STATE_FILE).read_bytes())["identity"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}


class Journal:
    """Keeps each image's latest outcome, without the answer itself, which stays on disk."""

    def __init__(self, folder: Path, identity: dict[str, Any], seed: int | None, new_seed: int) -> None:
        self.folder = folder
        self.outcomes: dict[str, Outcome] = {}
        self._identity = identity
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / STATE_FILE).exists():
            self._read_answers()
        # A run without a single answer is not worth keeping, and the next is meant to differ from it.
        state = self._read_state(seed) if any(map(self.answered, self.outcomes)) else {}
        self.seed: int = state.get("seed", new_seed if seed is None else seed)
        self.usage = Usage(**state.get("usage", {}))
        self.left_behind: set[str] = set(state.get("left_behind", ()))
        self.output_bytes: int = state.get("output_bytes", 0)
        (folder / RECORD_FILE).unlink(missing_ok=True)
        if not state:
            self.outcomes.clear()
            (folder / ANSWERS_FILE).write_bytes(b"")
        self.save_state()

    def add(self, image_id: str, outcome: Outcome) -> None:
        attempts = self.outcomes.get(image_id, {}).get("attempts", 0) + 1
        line = {"image_id": image_id, "attempts": attempts, **outcome}
        self.save_state()  # First, so that no answer is kept without the memory that it took.
        with (self.folder / ANSWERS_FILE).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        self._keep(line)

    def failed(self, image_id: str) -> bool:
        return "error" in self.outcomes.get(image_id, {})

    def answered(self, image_id: str) -> bool:
        return image_id in self.outcomes and not self.failed(image_id)

    def save_state(self) -> None:
        state = {
            "format_version": RERUN_FORMAT,
            "identity": self._identity,
            "seed": self.seed,
            "usage": asdict(self.usage),
            "left_behind": sorted(self.left_behind),
            "output_bytes": self.output_bytes,
        }
        write_whole(self.folder / STATE_FILE, state)

    def _keep(self, line: dict[str, Any]) -> None:
        self.outcomes[line["image_id"]] = {key: value for key, value in line.items() if key != "answer"}

    def _read_state(self, seed: int | None) -> dict[str, Any]:
        try:
            state = json.loads((self.folder / STATE_FILE).read_bytes())
            if state["format_version"] > RERUN_FORMAT:
                raise RunError(f"A later release of MUMU wrote {self.folder}. Upgrade MUMU. {_RESTART}")
            changed = [name for name, value in self._identity.items() if state["identity"].get(name) != value]
            if state["format_version"] == 1 and set(changed) <= {"images"}:
                log.info(
                    "The earlier run knows its images only by their sizes, so all of them are run again."
                )
                return {}
            changed += ["seed"] if seed not in (None, state["seed"]) else []
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise RunError(f"The earlier run in {self.folder} is damaged. {_RESTART}") from error
        if changed:
            raise RunError(
                f"The run in {self.folder} differs from this one in: {', '.join(changed)}. {_RESTART}"
            )
        return state

    def _read_answers(self) -> None:
        """Read up to the first line that was not written whole, and cut the file there."""
        with (self.folder / ANSWERS_FILE).open("ab+") as file:
            file.seek(0)
            sound_bytes = 0
            for text in file:
                try:
                    self._keep(json.loads(text if text.endswith(b"\n") else b""))
                except (ValueError, KeyError, TypeError):
                    break
                sound_bytes += len(text)
            file.truncate(sound_bytes)
