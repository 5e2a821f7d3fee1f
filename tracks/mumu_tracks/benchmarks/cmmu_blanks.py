"""Grading fill-in-the-blank replies by a match after normalising."""

import operator
import re
import unicodedata
from collections.abc import Mapping, Sequence
from decimal import Decimal

_ANSWER_LINE = re.compile(r"答案 ?(?:[(（] ?(\d{1,3}) ?[)）]|(\d{1,3}))?[ *]*[:：]")
_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻]+")
_LATEX_DRESSING = re.compile(
    r"\\(?:mathrm|textbf|text|rm|boxed|left|right|quad)(?![a-z])|\\[,;! ()\[\]]|\*\*|\$"
)
_LATEX_SYMBOLS = {
    r"\dfrac": r"\frac", r"\times": "×", r"\cdot": "·", r"\pi": "π", r"\Omega": "Ω", r"\%": "%",
    r"^{\circ}": "°", r"^\circ": "°", "−": "-", "⁄": "/",
}  # fmt: skip
_SIMPLE_FRACTION = re.compile(r"(?<!\d)\\frac\{+([\w.]+)\}+\{+([\w.]+)\}+")
_PLAIN_NUMBER = re.compile(r"[-+]?(?:0|[1-9]\d{0,19})(?:\.\d{1,8})?")
_MAX_ANSWER_LENGTH = 2000


def read_blanks(reply: str, sub_questions: int) -> dict[int, str]:
    """The last answer that a reply gives under each number. A one-line reply answers a lone sub-question."""
    markers = list(_ANSWER_LINE.finditer(reply))
    given = {}
    for position, marker in enumerate(markers, start=1):
        end = markers[position].start() if position < len(markers) else len(reply)
        text = reply[marker.end() : end].lstrip("* \t\r\n").partition("\n")[0].strip()
        number = marker[1] or marker[2] or (1 if sub_questions <= 1 else None)
        if number is not None and text and "[ANSWER_" not in text:
            given[int(number)] = text
    if not markers and sub_questions <= 1 and len(reply.strip().splitlines()) == 1:
        given[1] = reply.strip()
    return {number: text[:_MAX_ANSWER_LENGTH] for number, text in given.items()}


def share_right(given: Mapping[int, str], answers: Sequence[str]) -> float:
    """The share of all blanks that are right. Semicolons part the blanks of one sub-question."""
    right = total = 0
    for number, answer in enumerate(answers, start=1):
        blanks = _split(answer, ";") or [""]
        text = given.get(number, "")
        # A reply with more answers than there are blanks hedges, and earns nothing.
        readings = [_split(text, separators) for separators in (";", ";,、")]
        fitting = [reading for reading in readings if len(reading) <= len(blanks)]
        right += max((sum(map(operator.eq, reading, blanks)) for reading in fitting), default=0)
        total += len(blanks)
    return right / total if total else 0.0


def _split(text: str, separators: str) -> list[str]:
    return [_tidy(piece) for piece in re.split(f"[{separators}]", normalise(text))] if text.strip() else []


def normalise(text: str) -> str:
    """Drop differences of width, spacing and markup. Letter case stays: AaBb is not aabb, nor CO Co."""
    text = unicodedata.normalize("NFKC", _SUPERSCRIPTS.sub(lambda found: "^" + found[0], text))
    text = "".join(_LATEX_DRESSING.sub("", text).split())
    for command, symbol in _LATEX_SYMBOLS.items():
        text = text.replace(command, symbol)
    text = _SIMPLE_FRACTION.sub(r"\1/\2", text).replace("}{", "|")
    text = re.sub("[{}_]", "", text).rstrip(".。;,")
    # The prompt shows the answer in square brackets, and models copy them. An interval keeps its own.
    return re.sub(r"^\[([^\[\],]*)\]$", r"\1", text)


def _tidy(blank: str) -> str:
    blank = blank.strip('"“”').rstrip(".。")
    return f"{Decimal(blank).normalize():f}" if _PLAIN_NUMBER.fullmatch(blank) else blank
