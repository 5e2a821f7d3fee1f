"""`--extraction strict`: the letters that a reply clearly chooses, in any track. It never guesses."""

import re
import unicodedata
from collections.abc import Mapping

_MARKUP = re.compile(
    r"\\(?:text|math)(?:bf|rm|it)?\b|\\[()\[\],; ]|[*$`{}\"“”✅✔👉\ufe0f]|__|\[(?=\[)|(?<=\])\]"
    r"|</?(?:b|strong|em|s)>|<\|\w*end\w*\|>"
)
_STATEMENT = re.compile(
    r"\\boxed|\\fbox|<answer>|<\|begin_of_box\|>|[故应]选|(?:答案|正确选项)(?:[是为]:?| ?:)"
    r"|\bI(?: would| will|'d|'ll)? (?:choose|pick|select|go with|say)\b"
    r"|(?:\banswer(?: to \w+ question)?|\b(?:correct|best|right|closest) (?:option|choice))"
    r"(?:(?: is|'s| (?:would|should|must) be)\b(?: (?:therefore|thus|most|\w+ly)\b)*:?| ?[:=\n]| [-–])",
    re.IGNORECASE,
)
_LEAD_IN = re.compile(r"[\s#>:-]*(?:(?:option|choice|letter|选项?)\s*)?", re.IGNORECASE)
_LETTERS = re.compile(
    r"[(\[【']\s*([A-Z]+|[a-z])\s*[)\]】']|[(\[【]?([A-Z]+|[a-z](?=\.?$))(?![A-Za-z0-9]|['’][a-z]|\.\w\.)"
)
_JOINER = re.compile(r"\s*(?:[,、;/&和与及或]\s*)?(?:(?:and|or)\s+)?")
_WORD_OR_SYMBOL = re.compile(
    r"(?:[AI][ -]|I, |A: )(?!(?:is|because|since|as|and|or|which)\b|[A-Z](?:\W*$|\W+[A-Z]\b))[A-Za-z0-9]"
    r"|[A-Z] ?="
)
"""The article, the pronoun, the "A:" of a transcript, and a variable in a formula."""
_REJECTION = re.compile(r" ?(?:选?项)?是?(?:错|不|有误)| (?:is|are) (?:not|wrong|incorrect|false)\b")
_BOLD = re.compile(r"(?!\*\*I\*\* (?!is\b)[a-z])\*\*([^*\n]{1,300})\*\*")
_LABEL = re.compile(r"[(\[【]?[A-Z](?:[.:、)\]】]|$)")
_TEXT_WITH_LETTER = re.compile(r"([a-z])[.):=–-](.+)|(.+)\((?:option)?([a-z])\)")
_CALLED_RIGHT = re.compile(
    r"\b([A-Z])\)? is (?:the )?(?:correct|right|best|answer)\b"
    r"|(?:\bis|\bbe|\bto|matches):?\s+(?:(?:[Oo]ption|choice) \(?|\()([A-Z])\b"
    r"|\b(?i:it is|it's|so|therefore|thus|hence)[,:]? ([A-Z])\.?$"
)
_MAX_LINE_LENGTH = 1000
_MAX_CANDIDATES = 50


def read_strictly(reply: str, options: Mapping[str, str], *, single: bool = True) -> str | None:
    """The chosen letters in order. Several letters for a single choice are a hedge, and so no answer."""
    text = unicodedata.normalize("NFKC", reply)
    chosen = _Reader({letter: _plain(option) for letter, option in options.items()}).choice(text)
    return None if not chosen or (single and len(chosen) > 1) else "".join(sorted(chosen))


def _plain(text: str) -> str:
    return "".join(_MARKUP.sub("", unicodedata.normalize("NFKC", text)).casefold().split()).rstrip(".。")


class _Reader:
    def __init__(self, options: Mapping[str, str]) -> None:
        self._options = options

    def choice(self, reply: str) -> set[str]:
        text = _MARKUP.sub("", reply.replace(r"\boxed", r"\boxed ")).strip()
        statements = list(_STATEMENT.finditer(text))
        # A base model goes on to make up the next question, and answers that too.
        next_question = text.find("\nQuestion:", statements[0].end()) if statements else -1
        statements = [found for found in statements if next_question < 0 or found.start() < next_question]
        for found in reversed(statements[-_MAX_CANDIDATES:]):
            if letters := self._at_start(text[found.end() : found.end() + _MAX_LINE_LENGTH]):
                return letters
        lines = [line.strip()[:_MAX_LINE_LENGTH] for line in text.splitlines() if line.strip()]
        if not lines:
            return set()
        labelled = [self._at_start(line) for line in lines if _LABEL.match(line)]
        if len(labelled) == len(lines) <= len(self._options):  # It only copies options.
            return set().union(*labelled)
        is_bare = len(lines) == 1 or re.fullmatch(r"\W*[A-Z]\W*", lines[-1])
        if is_bare and (letters := self._standing_alone(lines[-1])):
            return letters
        bold = (_MARKUP.sub("", span).strip() for span in _BOLD.findall(reply)[-_MAX_CANDIDATES:])
        called_right = {"".join(groups) for groups in _CALLED_RIGHT.findall(" ".join(lines[-2:]))}
        for letters in (
            set().union(*(self._at_start(span) for span in bold if _LABEL.match(span))),
            called_right & self._options.keys(),
            set().union(*(self._by_text(line) for line in lines[-_MAX_CANDIDATES:] if _LABEL.match(line))),
            set().union(*labelled) if _LABEL.match(lines[0]) or _LABEL.match(lines[-1]) else set(),
        ):
            if len(letters) == 1:
                return letters
        return set()

    def _standing_alone(self, line: str) -> set[str]:
        """A line of letters, or one that begins with an option's label, or is an option's text."""
        line = line[_LEAD_IN.match(line).end() :]  # type: ignore[union-attr]
        only_letters = not re.sub(r"\band\b|[A-Z\W和与及]", "", line) or len(line.strip("().")) == 1
        return self._at_start(line) if only_letters or _LABEL.match(line) else self._by_text(line)

    def _by_text(self, line: str) -> set[str]:
        plain = _plain(line)
        named = {letter for letter, option in self._options.items() if option and option == plain}
        if not named and (found := _TEXT_WITH_LETTER.fullmatch(plain)):
            letter, text = (found[1] or found[4]).upper(), found[2] or found[3]
            named = {letter} if self._options.get(letter) == text else set()
        return named if len(named) == 1 else set()

    def _at_start(self, text: str) -> set[str]:
        """The letters that a text begins with, or the option whose text its first line is."""
        line = re.split(r"\n|</|<\|", text[_LEAD_IN.match(text).end() :])[0].strip()  # type: ignore[union-attr]
        if (
            len(line.strip("().[]")) > 1
            and not re.fullmatch(r"[A-Z\W]+", line)
            and (named := self._by_text(line))
        ):
            return named
        chosen: set[str] = set()
        at = 0
        while found := _LETTERS.match(line, at):
            letters, rest = set((found[1] or found[2]).upper()), line[found.end() :]
            # The option's own text may follow, and may begin with a capital that stands alone.
            option = self._options.get(min(letters)) if len(letters) == 1 else None
            is_copied = bool(option) and _plain(rest.lstrip(".:) ")) == option
            if found[2] and not is_copied and _WORD_OR_SYMBOL.match(line, found.start()):
                break
            if not letters <= self._options.keys() or _REJECTION.match(rest):
                break
            if chosen and (re.match(r" (?:is|are|was|would)\b|选?项", rest) or found[0].islower()):
                break  # It opens the explanation.
            chosen |= letters
            if is_copied or (found[1] and re.match(r" [A-Z]", rest)):  # "(I) C, D" is option I and its text.
                break
            at = _JOINER.match(line, found.end()).end()  # type: ignore[union-attr]
            if at == found.end() + 1 and rest[0] == " " and not re.fullmatch(r"[A-Z\W]+", rest):
                break
        return chosen if len(chosen) == 1 else self._by_text(line) or chosen
