"""Self-contained pages without scripts. Every page extends base.html, and all values are escaped."""

import base64
import io
import math
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from mumu_scoring.common.images import open_image
from mumu_scoring.html.box_labels import page_labels


def render_page(template: Path, /, **values: Any) -> str:
    """Render a template. It can extend "base.html" and import "plots.html"."""
    return _environment(template.parent).get_template(template.name).render(**values)


@cache
def _environment(folder: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([folder, Path(__file__).parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["axis_end"] = _axis_end
    environment.globals["page_labels"] = page_labels
    return environment


def _axis_end(largest: float) -> float:
    """The end of an axis from 0 that holds `largest` and has four round steps."""
    if largest <= 0:
        return 4
    unit = 10.0 ** math.floor(math.log10(largest / 4))
    return next(4 * step * unit for step in (1, 1.5, 2, 2.5, 4, 5, 7.5, 10, 15) if 4 * step * unit >= largest)


def thumbnail_uri(path: Path, longest_side: int = 480) -> str | None:
    """A data URI of the image as stored (EXIF orientation not applied), or None if it cannot be read."""
    from PIL import Image

    try:
        with open_image(path) as image:
            image.draft("RGB", (longest_side, longest_side))
            eight_bit = image.point(lambda value: value / 256) if image.mode.startswith("I;16") else image
            small = eight_bit.convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError):
        return None
    small.thumbnail((longest_side, longest_side))
    encoded = io.BytesIO()
    small.save(encoded, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
