"""The mapping files, which say what a source's labels mean in the challenge's terms."""

import shutil
from pathlib import Path

from mumu_data.tables import Columns, Row, read_table
from mumu_data.tags import Tag
from mumu_scoring.common.atomic import atomic_folder
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import did_you_mean
from mumu_scoring.rules import Rules
from mumu_scoring.split import Category
from mumu_scoring.text_rules import normalize_label

MAPPINGS_FOLDER = Path(__file__).resolve().parents[1] / "mappings"


def export_mappings(out: Path) -> list[str]:
    """Copy the built-in files to a new folder. An existing one may hold edits, and is refused."""
    with atomic_folder(out) as scratch:
        return [Path(shutil.copy(path, scratch)).name for path in sorted(MAPPINGS_FOLDER.glob("*.csv"))]


def read_mapping(name: str, own: Path | None, required: Columns) -> list[Row]:
    """Read the user's own file, or else the built-in one of that name."""
    return read_table(own or MAPPINGS_FOLDER / f"{name}.csv", required)


def mapping_note(name: str, own: Path | None) -> str:
    if own:
        return f"Its labels were mapped with the organizer's {own.name}."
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


def read_category_mapping(name: str, own: Path | None) -> dict[str, Category]:
    """The category that each of a source's names, normalized, stands for."""
    return {
        normalize_label(row["label"]): Category(
            row["name"] or row["label"],
            synonyms=tuple(filter(None, map(str.strip, row["synonyms"].split("|")))),
            synset=row["synset"] or None,
        )
        for row in read_mapping(name, own, ("label", "name", "synset", "synonyms"))
        if row["label"]
    }
