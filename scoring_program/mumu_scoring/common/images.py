"""Finding the images of a folder, and their ids."""

from pathlib import Path

from mumu_scoring.common.errors import MumuError

IMAGE_SUFFIXES = frozenset({".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"})


def find_images(folder: Path) -> dict[str, Path]:
    """Map ids to the images in a folder and below it, sorted by id.

    An id is the file name without its suffix. In a split, the annotations give the ids instead.
    """
    from mumu_scoring.split import ANNOTATIONS_FILE, load_split

    if not folder.is_dir():
        raise MumuError(f"{folder} is not a folder of images.")
    found: dict[str, Path] = {}
    if (folder / ANNOTATIONS_FILE).is_file():
        split = load_split(folder)
        found = {record.image_id: split.image_path(record) for record in split.records()}
    else:
        for path in sorted(folder.rglob("*")):
            concealed = any(
                part.startswith(".") or part == "__MACOSX" for part in path.relative_to(folder).parts
            )
            if path.suffix.lower() not in IMAGE_SUFFIXES or concealed or path.is_dir():
                continue
            if path.stem in found:
                raise MumuError(
                    f'{found[path.stem]} and {path} would both have the id "{path.stem}". Rename one.'
                )
            found[path.stem] = path
    if not found:
        raise MumuError(f"{folder} holds no images ({', '.join(sorted(IMAGE_SUFFIXES))}).")
    return dict(sorted(found.items()))
