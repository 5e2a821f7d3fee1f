"""Picks the novel categories, and so settles which categories each split has."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from mumu_data.challenge import AUDIT, PRIVATE_TEST, PUBLIC_TEST, TEST_SPLITS, VALIDATION
from mumu_data.splitting.draws import Draws
from mumu_data.splitting.mentions import Mentions, mentions_by_any_word, spellings
from mumu_data.splitting.pool import Pool
from mumu_data.splitting.recipe import Recipe
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import did_you_mean
from mumu_scoring.rules import Rules
from mumu_scoring.split import Category
from mumu_scoring.text_rules import label_lookup, normalize_label

_COMMONEST_SHARE = 0.05
"""The commonest categories are never drawn: without `person`, half the boxes would go."""

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CategoryPlan:
    novel: dict[str, str]
    """The split of each novel category."""
    by_split: dict[str, list[Category]]
    hidden: Mentions
    any_novel: Mentions


class NovelPicker:
    """Checks the recipe's own names when it is made, which is before any image is read."""

    def __init__(self, pool: Pool, recipe: Recipe, rules: Rules) -> None:
        self._pool, self._recipe, self._rules = pool, recipe, rules
        self._categories, merged = pool.vocabulary.categories, pool.vocabulary.merged
        self._fixed = {name for name in merged if not merged[name].free_text} or set(merged)
        self._public = {
            name
            for name, category in merged.items()
            if any(pool.sources[member.source].use not in TEST_SPLITS for member in category.members)
        }
        self._never = set(self._resolve(recipe.novel.never))
        self._given = self._given_novel()

    def plan(self, boxes: Mapping[str, Counter[str]], splits: Iterable[str], draws: Draws) -> CategoryPlan:
        """`boxes` counts the objects of each category in each scored split that has images."""
        novel = dict(self._given)
        candidates = self._candidates()
        order = [name for name in (VALIDATION, PRIVATE_TEST, PUBLIC_TEST) if name in boxes]
        total = round(self._recipe.novel.share * len(self._fixed))
        for position, split in enumerate(order):
            if getattr(self._recipe.novel, split) is None:
                wanted = len(range(position, total, len(order))) - list(novel.values()).count(split)
                picked = self._pick(candidates - novel.keys(), max(0, wanted), boxes[split], split, draws)
                novel |= dict.fromkeys(picked, split)
        # Free text such as "dogs" or "black dog" would give a novel "dog" away.
        mentions = mentions_by_any_word(self._categories[name] for name in novel)
        base = {
            name for name in self._categories if name in self._fixed or not self._named_in(name, mentions)
        }
        base -= novel.keys()
        hidden = mentions_by_any_word(
            self._categories[name] for name, split in novel.items() if split in TEST_SPLITS
        )
        by_split = {split: self._listed(split, base, novel) for split in splits}
        return CategoryPlan(novel, by_split | {AUDIT: by_split[PRIVATE_TEST]}, hidden, mentions)

    def _pick(
        self, candidates: set[str], wanted: int, boxes: Counter[str], split: str, draws: Draws
    ) -> list[str]:
        def rank(name: str) -> tuple[bool, bytes]:
            return boxes[name] < self._recipe.min_examples, draws.draw(split, "novel", name.encode())

        picked = sorted((name for name in candidates if boxes[name]), key=rank)[:wanted]
        if len(picked) < wanted:
            _log.warning(
                "%s has %d novel categories, not %d: no others have objects there and a name of their own.",
                split,
                len(picked),
                wanted,
            )
        return picked

    def _candidates(self) -> set[str]:
        """The categories whose names are part of no other label: `bear` is given away by `teddy bear`."""
        mentions = Mentions(self._categories[name] for name in self._fixed)
        exposed = {other for name in self._fixed for other in self._named_in(name, mentions) if other != name}
        exposed.update(*(mentions.within(label) for _, label in self._rules.tag_labels))
        by_count = sorted(self._fixed, key=lambda name: (-self._pool.box_counts[name], name))
        commonest = by_count[: int(len(by_count) * _COMMONEST_SHARE)]
        return self._fixed.difference(exposed, self._aliases, commonest, self._never)

    def _named_in(self, name: str, mentions: Mentions) -> set[str]:
        category = self._categories[name]
        texts = (name, *category.synonyms, (category.synset or "").rsplit(".", 2)[0])
        return set().union(*map(mentions.within, texts))

    @cached_property
    def _aliases(self) -> dict[str, set[str]]:
        """For each category, those of fixed vocabularies that share a spelling or a synset with it."""
        owners: dict[object, set[str]] = defaultdict(set)
        for name in self._fixed:
            for key in (*spellings(self._categories[name]), *self._pool.vocabulary.merged[name].synsets):
                owners[key].add(name)
        aliases: dict[str, set[str]] = defaultdict(set)
        for names in owners.values():
            for name in names if len(names) > 1 else ():
                aliases[name] |= names - {name}
        return dict(aliases)

    def _given_novel(self) -> dict[str, str]:
        """The novel categories that the recipe names, or that an organizer's own test images bring."""
        novel: dict[str, str] = {}
        for split in (VALIDATION, PUBLIC_TEST, PRIVATE_TEST):
            for name in self._resolve(getattr(self._recipe.novel, split) or ()):
                if novel.setdefault(name, split) != split or name in self._never:
                    raise MumuError(f'The recipe lists "{name}" twice under novel. Keep it in one list.')
        for name, split in novel.items():
            if alias := min(
                (other for other in self._aliases.get(name, ()) if novel.get(other) != split), default=None
            ):
                raise MumuError(
                    f'"{name}" cannot be novel without its alias "{alias}". List both or neither.'
                )
        for split in (PRIVATE_TEST, PUBLIC_TEST):
            for name, category in self._pool.vocabulary.merged.items():
                reserved = [m.category for m in category.members if self._pool.sources[m.source].use == split]
                brought = reserved and (name not in self._public or any(member.novel for member in reserved))
                if brought and name not in self._never and name not in self._aliases:
                    novel.setdefault(name, split)
        return novel

    def _resolve(self, names: Iterable[str]) -> list[str]:
        known = list(self._categories)
        lookup = label_lookup((name, category.synonyms) for name, category in self._categories.items())
        for name in names:
            if normalize_label(name) not in lookup:
                raise MumuError(
                    f'The recipe names the category "{name}", which no source has.{did_you_mean(name, known)}'
                )
        return [known[lookup[normalize_label(name)]] for name in names]

    def _listed(self, split: str, base: set[str], novel: dict[str, str]) -> list[Category]:
        """A split's categories, sorted, since a gap in the source's order would point to a hidden one."""
        pool, secret = self._pool, split in TEST_SPLITS
        names = (base if secret else base & self._public) | {name for name in novel if novel[name] == split}
        sets = sorted(
            {
                name
                for source, named in zip(pool.sources, pool.source_sets, strict=True)
                if secret or source.use not in TEST_SPLITS
                for name in named.values()
            }
        )
        return [
            replace(
                self._categories[name],
                novel=name in novel,
                sets=tuple(set_name for set_name in sets if name in pool.vocabulary.sets[set_name]),
            )
            for name in sorted(names)
        ]
