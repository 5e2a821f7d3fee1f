"""What this program needs of `mumu_scoring.common`, which it ships without. A test holds the two equal."""

IMAGE_SUFFIXES = frozenset(".avif .bmp .gif .heic .heif .jfif .jpeg .jpg .png .ppm .tif .tiff .webp".split())  # noqa: SIM905
LITTER = frozenset({"__macosx", "__pycache__", ".ds_store", "thumbs.db", "desktop.ini", "@eadir"})


def is_concealed(name: str) -> bool:
    """Whether a relative path, with forward slashes, is a file browser's litter or hidden by a dot."""
    return any(
        part.lower() in LITTER or (part.startswith(".") and part.strip(".")) for part in name.split("/")
    )
