"""The names that the box head looks for, and finding them in captions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import lemminflect

from mumu_baseline.runtime.settings import Category
from mumu_baseline.runtime.text.english import noun_phrases, words
from mumu_baseline.runtime.text.vocabulary import Vocabulary
from mumu_scoring.common.plurals import singular
from mumu_scoring.common.textfiles import read_text
from mumu_scoring.text_rules import normalize_label, single_line

_GENERAL_NAMES = Path(__file__).with_name("lvis_names.txt")
_LONGEST_NAME = 3
_LEAST_IMAGES = 3
_MOST_CAPTION_NAMES = 2000


def label_of(category: Category) -> str:
    return normalize_label(single_line(category.name))


def general_names() -> list[str]:
    listed = [Category(name=line) for line in read_text(_GENERAL_NAMES).splitlines()[1:]]
    return list(map(Vocabulary(listed).spoken, (category.name for category in listed)))


def caption_names(captions: Iterable[Sequence[str]], *, phrases: bool) -> list[str]:
    """The nouns that several images' captions use. With `phrases`, also with the word before them."""
    counts: Counter[str] = Counter()
    for own in captions:
        found = [phrase.split() for caption in own for phrase in noun_phrases(caption)]
        endings = (phrase[-length:] for phrase in found for length in range(1, 2 + phrases))
        counts.update(sorted({" ".join([*ending[:-1], singular(ending[-1])]) for ending in endings}))
    common = (name for name, count in counts.most_common(_MOST_CAPTION_NAMES) if count >= _LEAST_IMAGES)
    return [name for name in common if _may_be_noun(name.split()[-1])]


def _may_be_noun(word: str) -> bool:
    kinds = lemminflect.getAllLemmas(word)
    return len(word) > 1 and (not kinds or "NOUN" in kinds)


def choose_names(categories: Sequence[Category], others: Iterable[str]) -> list[str]:
    """The categories, then each other name that is no synonym or other number of an earlier one."""
    known = Vocabulary(categories).known
    new: dict[tuple[str, ...], str] = {}
    for name in others:
        *rest, last = name.split()
        if not known(name.split()):
            new.setdefault((*rest, singular(last)), name)
    return [*map(label_of, categories), *new.values()]


class Mentions:
    def __init__(self, categories: Sequence[Category], names: Sequence[str]) -> None:
        self._positions = {name: position for position, name in enumerate(names)}
        self._vocabulary = Vocabulary(
            [*categories, *(Category(name=name) for name in names[len(categories) :])]
        )

    def within(self, captions: Sequence[str]) -> list[int]:
        """The positions of the names that the captions use. "hot dog" does not mention a dog."""
        found = set()
        for said in map(words, captions):
            while said:
                lengths = range(min(_LONGEST_NAME, len(said)), 0, -1)
                matches = ((name, n) for n in lengths if (name := self._vocabulary.known(said[:n])))
                name, length = next(matches, (None, 1))
                found.add(name)
                said = said[length:]
        return sorted(self._positions[name] for name in found if name is not None)
