"""Merges the sources' categories into one vocabulary: by name, then synset, then synonym."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mumu_data.synonyms import with_synonyms
from mumu_data.words import squashed
from mumu_scoring.split import Category
from mumu_scoring.text_rules import normalize_label, without_qualifier


class Member(NamedTuple):
    source: int
    category: Category
    free_text: bool


@dataclass(eq=False)
class MergedCategory:
    members: list[Member]

    @property
    def trusted(self) -> list[Member]:
        """The members from fixed vocabularies, if any. Free text's synsets were assigned by a program."""
        return [member for member in self.members if not member.free_text] or self.members

    @property
    def free_text(self) -> bool:
        return all(member.free_text for member in self.members)

    @property
    def synsets(self) -> set[str]:
        return {member.category.synset for member in self.trusted if member.category.synset}

    @property
    def names(self) -> list[str]:
        return [normalize_label(member.category.name) for member in self.members]

    @property
    def synonyms(self) -> set[str]:
        listed = {normalize_label(word) for member in self.members for word in member.category.synonyms}
        return (listed | set(map(without_qualifier, self.names))) - {""}

    def category(self) -> Category:
        votes = Counter(normalize_label(member.category.name) for member in self.trusted)
        name = min(votes, key=lambda name: (-votes[name], len(name), name))
        synonyms = self.synonyms.union(self.names) - {name, without_qualifier(name)}
        return Category(name, tuple(sorted(synonyms)), synset=min(self.synsets, default=None))

    def absorb(self, other: "MergedCategory") -> bool:
        """Merge `other` into this category, unless one fixed vocabulary lists the two separately."""
        fixed = [member.source for member in self.members + other.members if not member.free_text]
        if other is self or not self.members or len(set(fixed)) < len(fixed):
            return False
        self.members, other.members = self.members + other.members, []
        return True


def merge_categories(members: Sequence[Member]) -> list[MergedCategory]:
    # Equal names always merge: the scorer could not tell them apart.
    by_name: dict[str, list[Member]] = defaultdict(list)
    for member in members:
        by_name[normalize_label(member.category.name)].append(member)
    merged = [MergedCategory(by_name[name]) for name in sorted(by_name)]
    merged.sort(key=lambda category: category.free_text)
    by_synset: dict[str, MergedCategory] = {}
    for category in merged:
        for synset in sorted(category.synsets):
            if by_synset.setdefault(synset, category).absorb(category):
                break
    _merge_by_synonym([category for category in merged if category.members])
    return [category for category in merged if category.members]


def _merge_by_synonym(merged: list[MergedCategory]) -> None:
    owners: dict[str, list[MergedCategory]] = defaultdict(list)
    for category in merged:
        for spelling in set(map(squashed, category.synonyms.union(category.names))):
            owners[spelling].append(category)
    for category in merged:
        others = {other for name in category.names for other in owners[squashed(name)] if other.members}
        others.discard(category)
        # Free text has many spellings of one thing, so only fixed categories make a synonym ambiguous.
        candidates = [other for other in others if not other.free_text] or list(others)
        if len(candidates) == 1:
            theirs, ours = candidates[0].synsets, category.synsets
            if not theirs or not ours or theirs & ours:
                candidates[0].absorb(category)


@dataclass
class Vocabulary:
    merged: dict[str, MergedCategory]
    categories: dict[str, Category]
    renames: list[dict[str, str]]
    """For each source, the merged name of each of its categories."""
    sets: dict[str, frozenset[str]] = field(default_factory=dict)
    """The sets that `covers` can name."""

    def add_set(self, wanted: str, names: frozenset[str]) -> str:
        """Store a set of categories and return its name, with a number added if another set has that name."""
        name, number = wanted, 1
        while self.sets.setdefault(name, names) != names:
            number += 1
            name = f"{wanted}-{number}"
        return name


def build_vocabulary(sources: Sequence[tuple[Sequence[Category], bool]]) -> Vocabulary:
    """Each source is given as its categories, and whether they are free text."""
    members = [
        Member(position, category, free_text)
        for position, (categories, free_text) in enumerate(sources)
        for category in categories
    ]
    vocabulary = Vocabulary({}, {}, [{} for _ in sources])
    groups = merge_categories(members)
    for merged, category in zip(groups, with_synonyms([group.category() for group in groups]), strict=True):
        vocabulary.merged[category.name], vocabulary.categories[category.name] = merged, category
        for member in merged.members:
            vocabulary.renames[member.source][member.category.name] = category.name
    return vocabulary
