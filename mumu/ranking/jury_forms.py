"""The open questions, as blank entries of the jury's file."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

from mumu.ranking.entries import COST_ESTIMATED, SEVERAL_RERUNS
from mumu.ranking.jury import HASH_LENGTH, WAIVABLE, code_of, is_blank, parse_entries, read_jury
from mumu.ranking.results import Question, Ranking, UploadRow
from mumu_scoring import MumuError
from mumu_scoring.common.atomic import write_text
from mumu_scoring.common.textfiles import read_text

TEMPLATE_FILE = "jury-template.yaml"

_TEMPLATE_HEADING = (
    "# The open questions. This file is written anew, so copy an entry to the jury's own file.\n"
)
_FILE_HEADING = "# The jury's file. `mumu finals` adds new questions at its end, and changes nothing else.\n"
_INSTRUCTIONS = """\
# Fill in an entry's decision, its reason and its date (2027-03-01). The reason is published.
# An entry that is left blank decides nothing.
#   settle      closes the questions, and the upload stays; for a missing check, this waives it
#   accept      the same; it also brings back an upload that was left out or disqualified
#   disqualify  takes out the upload, or the whole team if you remove the `upload` line
#   correct     sets `figures`, such as {gflops_224: 0.716}
#   choose      names the `rerun` that counts
#   award       gives the `award` to a team's upload; `withhold` gives it to nobody
"""
_EXTRA_KEYS: dict[str, dict[str, object]] = {SEVERAL_RERUNS: {"rerun": ""}, COST_ESTIMATED: {"figures": {}}}


def check_template(folder: Path) -> None:
    """Refuse to write over decisions that someone typed into the template."""
    path = folder / TEMPLATE_FILE
    with suppress(MumuError):
        if not path.exists() or not read_jury(path):
            return
    raise MumuError(f"{path} was filled in, and would be replaced. Move it, and name it with --jury.")


def write_template(ranking: Ranking, folder: Path) -> None:
    write_text(folder / TEMPLATE_FILE, "\n".join([_TEMPLATE_HEADING + _INSTRUCTIONS, *_forms(ranking)]))


def add_questions(ranking: Ranking, path: Path) -> bool:
    """Append the questions that have no blank entry yet. False if the file's layout does not allow that."""
    text = read_text(path) if path.exists() else _FILE_HEADING + _INSTRUCTIONS
    entries = parse_entries(text, path)
    # As text, since the jury may have typed anything into an entry that it has not finished.
    asked = str([entry for entry in entries if is_blank(entry)])
    if not (forms := list(_forms(ranking, asked))):
        return True
    longer = "\n".join([text.removesuffix("\n") + "\n", *forms])
    with suppress(MumuError):
        if parse_entries(longer, path)[: -len(forms)] == entries:
            write_text(path.resolve(), longer)
            return True
    return False


def _forms(ranking: Ranking, asked: str = "") -> Iterator[str]:
    """What holds up a prize comes first. A check that no prize needs is no question."""
    holding = [upload for upload in ranking.uploads if upload.holds_up]
    for upload in holding:
        yield from _upload_forms(upload, asked)
    hashes = {row.team: row.sha256[:HASH_LENGTH] for row in ranking.ranking}
    waiting = {name for upload in holding for name in upload.holds_up}
    for award in ranking.awards:
        if award.provisional and award.name not in waiting and repr(award.name) not in asked:
            lines = [f"{row.team}, upload {hashes[row.team]}: {row.evidence}" for row in award.candidates]
            yield _form(
                [f"{award.name}. {award.rule}", *lines], {"award": award.name, "team": "", "upload": ""}
            )
    for upload in ranking.uploads:
        if not upload.holds_up:
            yield from _upload_forms(upload, asked)


def _upload_forms(upload: UploadRow, asked: str) -> Iterator[str]:
    """Questions that one decision can answer share an entry. A waiver is never a part of another."""
    groups = defaultdict[object, list[Question]](list)
    for question in upload.questions:
        code = code_of(question.id)
        is_needed = question.is_open and (upload.holds_up or code not in WAIVABLE)
        can_appeal = question.excludes and not question.is_answered and upload.outcome == "left out"
        if (is_needed or can_appeal) and question.id not in asked:
            groups[code if code in WAIVABLE or code in _EXTRA_KEYS else question.excludes].append(question)
    weight = f"It holds up {', '.join(upload.holds_up)}." if upload.holds_up else "No prize waits for it."
    for questions in groups.values():
        ids = [question.id for question in questions]
        subject = {"team": upload.team, "upload": upload.sha256[:HASH_LENGTH], "questions": ids}
        comments = [f"Upload {upload.submission} ({upload.outcome}). {weight}"]
        comments += [question.text for question in questions]
        yield _form(comments, subject | _EXTRA_KEYS.get(code_of(ids[0]), {}))


def _form(comments: Collection[str], values: dict[str, object]) -> str:
    def printable(text: str, spell: Callable[[int], str]) -> str:
        return "".join(letter if letter.isprintable() else spell(ord(letter)) for letter in text)

    # A team chooses some of this text, and must not be able to start a line of its own.
    lines = [f"# {line}" for text in comments for line in textwrap.wrap(printable(text, lambda _: " "), 108)]
    for number, (key, value) in enumerate({**values, "decision": "", "reason": "", "date": ""}.items()):
        quoted = printable(json.dumps(value, ensure_ascii=False), "\\U{:08x}".format)
        lines.append(f"{'  ' if number else '- '}{key}: {quoted}")
    return "\n".join(lines) + "\n"
