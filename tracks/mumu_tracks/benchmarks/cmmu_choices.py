"""Reading the chosen letters from a reply in Chinese."""

import re
import unicodedata
from collections.abc import Mapping

# The patterns see the text after NFKC, which makes full-width letters, colons and commas plain.
_MARKER = re.compile(r"答案[是为]?[ *]*:[\s*$\[(【\"“]*(?:\\boxed\{|选项?\s*)?")
_SEPARATOR = r"(?:[ ,、;/&*和与及\[\]()【】]|and)"
_NEXT_LETTERS = re.compile(rf"{_SEPARATOR}*([A-Z]+)(?![A-Za-z0-9])")
_ONLY_LETTERS = re.compile(rf"(?:(?:正确)?答案[是为]?|选)?((?:[A-Z\s.。]|{_SEPARATOR})++)")
_GOES_ON = re.compile(r" ?[^\s.。,;*$}\])】\"”]")
_IS_REJECTED = re.compile(r" ?(?:选?项)?是?(?:错|不|有误)")


def read_choices(reply: str, options: Mapping[str, str], *, single: bool) -> set[str]:
    """The letters that a reply chooses among `options`. Empty if it chooses none."""
    text, valid = unicodedata.normalize("NFKC", reply).strip(), set(options)
    for marker in reversed(list(_MARKER.finditer(text))):
        if letters := _letters_at(text, marker.end(), valid, single):
            return letters
    if listed := _ONLY_LETTERS.fullmatch(text):
        letters = set(re.findall("[A-Z]", listed[1]))
        return letters if letters <= valid else set()
    if quoted := _quoted_options(text, options):
        return quoted
    last_capital = next((character for character in reversed(text) if character.isupper()), "")
    return valid & {last_capital}


def _letters_at(text: str, start: int, valid: set[str], single: bool) -> set[str]:
    runs = []
    while (found := _NEXT_LETTERS.match(text, start)) and set(found[1]) <= valid:
        runs.append(found[1])
        start = found.end()
    # In "答案：B，A项错误" the last letter opens the explanation.
    if len(runs) > 1 and (_GOES_ON if single else _IS_REJECTED).match(text, start):
        runs.pop()
    return set("".join(runs))


def _quoted_options(text: str, options: Mapping[str, str]) -> set[str]:
    """The letters of a reply that only copies options, such as "B. CO2", whose last capital is no choice."""
    letters = set()
    for line in filter(None, (_squeezed(line).rstrip(".。") for line in text.splitlines())):
        letter, mark, rest = line[0], line[1:2], line[2:]
        if letter not in options or mark not in ".)、" or not _squeezed(options[letter]).startswith(rest):
            return set()
        letters.add(letter)
    return letters


def _squeezed(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).split())
