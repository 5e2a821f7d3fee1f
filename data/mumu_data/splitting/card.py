"""The data card, which participants may read, and the organizer's report, which they may not."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from mumu_data.challenge import AUDIT, TEST_SPLITS, TRAIN, VALIDATION
from mumu_data.importers.coco import UNKNOWN_LICENCE
from mumu_data.splitting.writer import SplitWriter
from mumu_scoring.common.tables import markdown_table, markdown_text
from mumu_scoring.rules import NAMESPACES
from mumu_scoring.split import SplitInfo


def data_card(splits: dict[str, SplitWriter]) -> str:
    """The public data card. It gives only the number of images for the test splits."""
    public = [splits[TRAIN], splits[VALIDATION]]
    recipe = public[0].recipe
    tests = " and ".join(f"{splits[name].counts.images:,} in {name}" for name in TEST_SPLITS)
    visible = [name for name, split in public[0].plan.novel.items() if split == VALIDATION]
    return _joined(
        "# Data card",
        _plain(recipe.description),
        "## Counts",
        _counts_table(public),
        f"The tests' labels are secret. Their images number {tests}.",
        "The organizers also keep an audit set, which nobody receives." * (AUDIT in splits),
        *_sources(public),
        "## Novel categories",
        "A novel category has no boxes in train. Each test has hidden novel categories of its own.",
        f"Those of validation: {_listed(sorted(visible))}",
        *_degraded_note(public[0]),
        *_too_few(public[1]),
    )


def organizer_report(splits: dict[str, SplitWriter], problems: Counter[str]) -> str:
    everything, train = list(splits.values()), splits[TRAIN]
    mentions = sum((split.mentions for split in everything), Counter[str]())
    novel_rows = [
        (name, split, splits[split].counts.boxes[name], mentions[name] if split in TEST_SPLITS else "")
        for name, split in sorted(train.plan.novel.items(), key=lambda pair: pair[::-1])
    ]
    fate = "were dropped" if train.recipe.novel.captions == "drop" else "remain, as the recipe asks"
    return _joined(
        "# Organizer's report",
        "**Secret.** This folder names the hidden categories and the origin of every test image.",
        "## Counts",
        _counts_table(everything),
        *_sources(everything),
        "## Novel categories",
        _table(("Category", "Split", "Objects there", "Public captions that mention it"), novel_rows),
        f"Those captions are listed in caption-mentions.csv, and {fate}.",
        "## Problems",
        "problems.csv lists each." if problems else "None.",
        _table(("Problem", "Images"), problems.most_common()),
        *(part for split in everything[1:] for part in _too_few(split)),
    )


def _counts_table(splits: Sequence[SplitWriter]) -> str:
    rows: list[Sequence[object]] = [("Images", *(split.counts.images for split in splits))]
    rows.append(("Degraded copies among them", *(split.copies for split in splits)))
    for task in (*NAMESPACES, "detection", "captioning"):
        rows.append((f"Images labelled for {task}", *(split.counts.by_task[task] for split in splits)))
    rows.append(("Objects", *(split.counts.boxes.total() for split in splits)))
    rows.append(("Crowd regions", *(split.counts.crowds for split in splits)))
    rows.append(("Captions", *(split.counts.captions for split in splits)))
    rows.append(("Categories", *(len(split.plan.by_split[split.name]) for split in splits)))
    for source in sorted({source for split in splits for source in split.counts.by_source}):
        rows.append((f"Images from {source}", *(split.counts.by_source[source] for split in splits)))
    return _table(("", *(split.name for split in splits)), rows)


def _sources(splits: Sequence[SplitWriter]) -> list[str]:
    sources = [splits[0].pool.sources[at] for at in sorted(set().union(*(split.sources for split in splits)))]
    rows = [
        (
            source.name,
            " ".join(source.split.info.licences.values()) or UNKNOWN_LICENCE,
            " ".join([*source.imported.notes, *_origin_notes(source.split.info)]),
        )
        for source in sources
    ]
    return ["## Sources and licences", _table(("Source", "Credit and terms", "Notes"), dict.fromkeys(rows))]


def _origin_notes(info: SplitInfo) -> Iterator[str]:
    if info.generated:
        yield "Generated images."
    if info.labelling:
        where = "are scored like people's" if info.labelling.for_scoring else "are in train alone"
        yield f"Model-labelled by {', '.join(info.labelling.teachers)}. Those labels {where}."


def _degraded_note(split: SplitWriter) -> list[str]:
    if not split.recipe.degraded:
        return []
    note = "A degraded copy has the one fault that a program gave it. Nobody looked at the result."
    assumed = " Its original is assumed to be of good quality, unless a source says otherwise."
    return ["## Degraded copies", note + assumed * split.recipe.originals_are_good]


def _too_few(split: SplitWriter) -> list[str]:
    counts, minimum = split.counts, split.recipe.min_examples
    if not counts.images:
        return []
    tags = [(":".join(tag), counts.positives[tag], counts.negatives(tag)) for tag in split.rules.tag_labels]
    boxes = [(category.name, counts.boxes[category.name]) for category in split.plan.by_split[split.name]]
    return [
        f"## Too few examples in {split.name}",
        f"A label without examples is not scored. With fewer than {minimum}, its score is mostly chance.",
        f"- Tags without examples: {_listed(name for name, yes, _ in tags if not yes)}\n"
        f"- Tags with few: {_listed(f'{name} ({yes})' for name, yes, _ in tags if 0 < yes < minimum)}\n"
        "- Tags without counter-examples, which are not scored: "
        f"{_listed(name for name, yes, no in tags if yes and not no)}\n"
        "- Tags with few counter-examples, so that always naming them scores well: "
        f"{_listed(f'{name} ({no})' for name, yes, no in tags if yes and 0 < no < minimum)}\n"
        f"- Categories without objects: {_listed(name for name, count in boxes if not count)}\n"
        f"- Categories with few: {_listed(f'{name} ({n})' for name, n in boxes if 0 < n < minimum)}",
    ]


def _plain(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else markdown_text(value)


def _listed(names: Iterable[str]) -> str:
    return (", ".join(map(_plain, names)) or "none") + "."


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    body = list(rows)
    return markdown_table(header, body, _plain) if body else ""


def _joined(*parts: str) -> str:
    return "\n\n".join(filter(None, parts)) + "\n"
