"""What this program needs of `mumu_scoring.common`, which it ships without. A test holds the two equal."""

PREDICTIONS_FILE = "predictions.json"
IMAGE_SUFFIXES = frozenset(".avif .bmp .gif .heic .heif .jfif .jpeg .jpg .png .ppm .tif .tiff .webp".split())  # noqa: SIM905
LITTER = frozenset({"__macosx", "__pycache__", ".ds_store", "thumbs.db", "desktop.ini", "@eadir"})


def is_litter(name: str) -> bool:
    """Whether a relative path, with forward slashes, is or lies in what a file browser or Python leaves."""
    return any(part.lower() in LITTER or part.startswith("._") for part in name.split("/"))


def is_concealed(name: str) -> bool:
    return is_litter(name) or any(part.startswith(".") and part.strip(".") for part in name.split("/"))
