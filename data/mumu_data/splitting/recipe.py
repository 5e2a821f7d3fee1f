"""The recipe of a challenge: a YAML file, flags, or both."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import check_format_version, convert, read_yaml
from mumu_scoring.rules import Count, Share, overlay

RECIPE_FORMAT = 2
"""Version 1 always states `sizes.audit` and `novel.captions`, so it reads as it is."""

Size = Annotated[int, msgspec.Meta(ge=0)]
Use = Literal["any", "train", "validation", "public_test", "private_test"]


class _Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class SourceRecipe(_Section, frozen=True):
    path: str
    use: Use = "any"
    """The split that gets all of its images."""


class Sizes(_Section, frozen=True):
    """Photos in each split, before degraded copies. None is the default size, or less if photos are short."""

    validation: Size | None = None
    public_test: Size | None = None
    private_test: Size | None = None
    train: Count | None = None
    audit: Size | None = None


class NovelRecipe(_Section, frozen=True):
    share: Share = 0.2
    """The share of the categories that is novel, divided evenly over the splits that are scored."""
    never: tuple[str, ...] = ()
    validation: tuple[str, ...] | None = None
    public_test: tuple[str, ...] | None = None
    private_test: tuple[str, ...] | None = None
    captions: Literal["report", "drop"] = "drop"


class Recipe(_Section, frozen=True):
    sources: tuple[str | SourceRecipe, ...] = ()
    format_version: int = RECIPE_FORMAT
    description: str = ""
    seed: Size = 0
    scale: Annotated[float, msgspec.Meta(gt=0, le=1000)] | None = None
    sizes: Sizes = Sizes()
    novel: NovelRecipe = NovelRecipe()
    degraded: Share = 0.0
    """Degraded copies to add to each split, as a share of its photos."""
    originals_are_good: bool = True
    min_examples: Count = 5

    @property
    def source_recipes(self) -> list[SourceRecipe]:
        return [SourceRecipe(source) if isinstance(source, str) else source for source in self.sources]

    def settled(self) -> "Recipe":
        """The recipe with its sources as sorted absolute paths, for comparing two recipes."""
        paths = sorted((str(Path(source.path).resolve()), source.use) for source in self.source_recipes)
        sources = tuple(SourceRecipe(*pair) for pair in paths)
        return msgspec.structs.replace(self, sources=sources, format_version=RECIPE_FORMAT)


def load_recipe(path: Path | None, flags: dict[str, Any]) -> Recipe:
    """Lay `flags` over the file's keys. Their sources are added to the file's."""
    stored = read_yaml(path) if path else {}
    if not isinstance(stored, dict):
        raise MumuError(f"{path} must hold keys and values, such as `sources: [coco, lvis]`.")
    check_format_version(stored.get("format_version", RECIPE_FORMAT), RECIPE_FORMAT, path)
    beside = path.parent if path else Path()
    sources = [
        SourceRecipe(str(beside / Path(source.path).expanduser()), source.use)
        for source in convert(stored, Recipe, path).source_recipes
    ]
    recipe = convert(overlay(stored | {"sources": []}, flags), Recipe, "The options")
    sources += recipe.source_recipes
    if not sources:
        raise MumuError("Name the splits to draw on, as arguments or as `sources` in a --recipe file.")
    folders = [Path(source.path).resolve() for source in sources]
    if repeated := next((folder for folder in folders if folders.count(folder) > 1), None):
        raise MumuError(f"The source {repeated} is named twice.")
    return msgspec.structs.replace(recipe, sources=tuple(sources))
