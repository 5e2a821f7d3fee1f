"""Several splits as one. Nothing is copied, and each image keeps what was checked on it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from mumu_scoring.common.errors import listed
from mumu_scoring.rules import Rules
from mumu_scoring.split import Category, Record, Split, SplitInfo, joined_labelling
from mumu_scoring.text_rules import label_lookup, normalize_label

logger = logging.getLogger(__name__)


def _set_name(part: int, name: str | None) -> str:
    """None stands for all categories of that split."""
    return str(part) if name is None else f"{part}/{name}"


@dataclass(frozen=True)
class JoinedSplit(Split):
    parts: tuple[Split, ...]
    names: tuple[dict[str, str], ...]
    """For each part, the joined name of each of its categories."""

    def records(self, rules: Rules | None = None, *, check_ids: bool = True) -> Iterator[Record]:
        for number, (part, names) in enumerate(zip(self.parts, self.names, strict=True)):
            folder = part.folder.resolve()
            for record in part.records(rules, check_ids=check_ids):
                record.image_id = f"{number}/{record.image_id}"
                record.image = str(folder / record.image)
                record.source = record.source or folder.name
                if record.objects is not None:
                    _rename(record, names, number)
                yield record


def _rename(record: Record, names: dict[str, str], part: int) -> None:
    for item in record.objects or ():
        item.label = names[item.label]
    # The categories of the other splits were not looked for in this image.
    if names and (record.covers is not None or record.absent is None):
        record.covers = _set_name(part, record.covers)
    record.absent = [names[name] for name in record.absent or ()]
    record.partial = record.partial and [names[name] for name in record.partial]


def join_splits(parts: Sequence[Split]) -> JoinedSplit:
    """A category is that of an earlier split if it has its name, or one of its synonyms as a name."""
    joined: list[Category] = []
    renamings, mixed = [], []
    for number, part in enumerate(parts):
        part_names = {normalize_label(category.name) for category in part.categories}
        lookup = label_lookup((known.name, known.synonyms) for known in joined)
        names: dict[str, int] = {}
        for category in part.categories:
            name = normalize_label(category.name)
            position = lookup.get(name)
            # Two categories of one split stay two.
            if (
                position is None
                or normalize_label(joined[position].name) in part_names - {name}
                or position in names.values()
            ):
                position = len(joined)
                joined.append(Category(category.name, novel=category.novel))
            earlier, names[category.name] = joined[position], position
            if earlier.novel != category.novel:
                mixed.append(earlier.name)
            joined[position] = msgspec.structs.replace(
                earlier,
                synonyms=tuple(dict.fromkeys([*earlier.synonyms, *category.synonyms])),
                novel=earlier.novel or category.novel,
                sets=(*earlier.sets, *(_set_name(number, group) for group in (None, *category.sets))),
            )
        renamings.append({name: joined[position].name for name, position in names.items()})
    if mixed:
        logger.warning("Novel in one split, and so trained from none: %s.", listed(dict.fromkeys(mixed)))
    infos = [part.info for part in parts]
    info = SplitInfo(generated=all(info.generated for info in infos), labelling=joined_labelling(infos))
    return JoinedSplit(parts[0].folder, tuple(joined), info, tuple(parts), tuple(renamings))
