"""The mapping files, which say what a source's labels mean in the challenge's terms."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from mumu_data.importers.source import Source
from mumu_data.synonyms import with_synonyms
from mumu_data.tables import Columns, Row, read_table
from mumu_data.tags import Tag
from mumu_scoring.category_lists import read_category_list
from mumu_scoring.common.errors import MumuError, listed
from mumu_scoring.common.files import file_digest
from mumu_scoring.common.outputs import FolderKind, write_output
from mumu_scoring.common.textfiles import did_you_mean
from mumu_scoring.rules import Rules
from mumu_scoring.split import Category
from mumu_scoring.text_rules import label_lookup, normalize_label, single_line

Key = TypeVar("Key")

_log = logging.getLogger(__name__)
MAPPINGS_FOLDER = Path(__file__).resolve().parents[1] / "mappings"


def export_mappings(out: Path) -> list[str]:
    """Copy the built-in files to a folder. One that holds an edit of them is refused."""
    built_in = {path.name: path for path in sorted(MAPPINGS_FOLDER.glob("*.csv"))}
    present = [name for name in built_in if (out / name).is_file()]
    if edited := [name for name in present if file_digest(out / name) != file_digest(built_in[name])]:
        raise MumuError(f"{out} holds your own {listed(edited)}. Nothing was changed. Name another place.")
    with write_output(out, FolderKind("mappings", lambda folder: present)) as scratch:
        for path in built_in.values():
            shutil.copyfile(path, scratch / path.name)
    return list(built_in)


def read_mapping(name: str, user_file: Path | None, required: Columns) -> list[Row]:
    """Read the user's own file, or else the built-in one of that name."""
    return read_table(user_file or MAPPINGS_FOLDER / f"{name}.csv", required)


def mapping_note(name: str, user_file: Path | None) -> str:
    if user_file:
        return f"Its labels were mapped with the organizer's {user_file.name}."
    return f"Its labels were mapped with {name}.csv, which is model-labelled."


def tags_in(row: Row, column: str, rules: Rules) -> list[Tag]:
    """Read a cell of tags with spaces between them, each as `label` or `namespace:label`."""
    tags = []
    for word in row[column].lower().replace(",", " ").split():
        fitting = [tag for tag in rules.tag_labels if word in (tag[1], ":".join(tag))]
        if len(fitting) != 1:
            hint = did_you_mean(word, (label for _, label in rules.tag_labels))
            problem = (
                "is in two namespaces. Write namespace:label."
                if fitting
                else f"is no tag of the rules.{hint}"
            )
            raise MumuError(f'{row}: "{word}" {problem} `mumu data mappings` exports files for --mapping.')
        tags += fitting
    return tags


def set_categories(
    source: Source, given: Mapping[Key, Category], user_file: Path | None, built_in: str
) -> dict[Key, str]:
    """Give the source its categories, mapped and without repeats, and return the name for each key."""
    mapped = _read_category_mapping(built_in, user_file) if user_file or built_in != "lvis" else {}
    # In somebody's own vocabulary, "mouse" need not be the thing that COCO means.
    if (
        not user_file
        and built_in == "coco"
        and mapped.keys() - {normalize_label(c.name) for c in given.values()}
    ):
        mapped = {}
    if mapped:
        source.notes.append(mapping_note(built_in, user_file))
    categories: dict[str, Category] = {}
    labels = {}
    for key, original in given.items():
        if not (name := single_line(original.name)):
            raise MumuError(f"The category {key} has no name.")
        category = mapped.get(normalize_label(name)) or Category(name)
        synonyms = dict.fromkeys((*category.synonyms, *original.synonyms, name))
        category = replace(
            category,
            synonyms=tuple(s for s in synonyms if normalize_label(s) != normalize_label(category.name)),
            sets=(source.name,),
            synset=category.synset or original.synset,
        )
        labels[key] = categories.setdefault(normalize_label(category.name), category).name
    source.categories = list(categories.values())
    return labels


def mark_novel(source: Source, names_file: Path) -> None:
    """Mark the categories that the file names. Names and synonyms match as labels do in scoring."""
    names = label_lookup((category.name, category.synonyms) for category in with_synonyms(source.categories))
    given = read_category_list(names_file)
    # A split's categories.json lists all of them, and says which are novel.
    wanted = [category.name for category in [entry for entry in given if entry.novel] or given]
    novel = {names.get(normalize_label(name)) for name in wanted}
    source.categories = [replace(c, novel=position in novel) for position, c in enumerate(source.categories)]
    _log.info("%d of the %d categories are novel.", len(novel - {None}), len(source.categories))
    if missing := [name for name in wanted if normalize_label(name) not in names]:
        hint = did_you_mean(missing[0], names) if len(missing) < len(wanted) else ""
        _log.warning("These names of %s match no category here: %s.%s", names_file, listed(missing), hint)


def _read_category_mapping(name: str, user_file: Path | None) -> dict[str, Category]:
    """The category that each of a source's names, normalized, stands for."""
    return {
        normalize_label(row["label"]): Category(
            row["name"] or row["label"],
            synonyms=tuple(filter(None, map(str.strip, row["synonyms"].split("|")))),
            synset=row["synset"] or None,
        )
        for row in read_mapping(name, user_file, ("label", "name", "synset", "synonyms"))
        if row["label"]
    }
