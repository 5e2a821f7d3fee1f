"""The competition's pages: Markdown templates whose numbers come from the rules."""

import json
import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from mumu.bundle.archive import under
from mumu.bundle.settings import Settings
from mumu.ranking.criteria import award_rule, order_rule
from mumu_scoring.common.archives import Files, files_in
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.project_files import project_file
from mumu_scoring.common.textfiles import read_text
from mumu_scoring.predictions import SCHEMA_VERSION
from mumu_scoring.rules import Rules

# Codabench renders HTML in Markdown, and takes text between dollar signs for a formula.
_MARKUP = re.compile(r"[\\`*_\[\]<>&|$~#]")
_TABLE_RULE = re.compile(r"^[ |:-]*-[ :]*\|[ |:-]*$", re.MULTILINE)
# Codabench styles only its own tables, of class "ui". A style that came first would be dropped with the head.
TABLE_STYLE = """
<style>
table:not(.ui) { border-collapse: collapse; margin: 1em 0; }
table:not(.ui) th, table:not(.ui) td { border: 1px solid #ccc; padding: 0.4em 0.8em; text-align: left; }
</style>
"""


def number(value: float) -> str:
    """0.0005 and 6,000, never 5e-04 or 0.30000000000000004."""
    return f"{Decimal(f'{value:.12g}'):,f}"


def _text(value: object) -> str:
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", " ".join(str(value).split()))


def _link(url: str) -> str:
    return f"[{_text(url)}]({quote(url, safe=':/?#@!&=+,;%~')})"


_FILTERS = {
    "number": number,
    "percent": lambda share: f"{number(100 * share)}%",
    "text": _text,
    "code": lambda value: f"<code>{_text(value)}</code>" if re.search("[`$\n]", value) else f"`{value}`",
    "link": _link,
}


def _example(rules: Rules, label: str) -> str:
    tags = {namespace: list(labels[:1]) for namespace, labels in rules.tags.items()}
    detection = {"label": label, "score": 0.93, "bbox_xyxy": [15.8, 47.1, 211.6, 426.9]}
    limits = rules.limits
    figures = {
        "parameters_m": limits.parameters_m / 4,
        "gflops_224": 18.5,
        "peak_memory_gb": limits.peak_memory_gb / 2,
    }
    return (
        f'{{"schema_version": "{SCHEMA_VERSION}",\n "model_info": {json.dumps(figures)},\n "predictions": [\n'
        f'  {{"image_id": "file_name_stem",\n   "tags": {json.dumps(tags)},\n'
        f'   "detections": [{json.dumps(detection)}],\n   "caption": "One line about the image."}}]}}'
    )


def _sources(settings: Settings) -> Files:
    sources = files_in(project_file("pages"))
    if settings.pages is None:
        return sources
    if not Path(settings.pages).is_dir():
        raise MumuError(f"The settings name {settings.pages} as the pages, but that is not a folder.")
    replacements = files_in(Path(settings.pages))
    if unknown := min(replacements.keys() - sources.keys(), default=None):
        raise MumuError(f"{settings.pages}: {unknown} is none of the pages: {', '.join(sorted(sources))}.")
    return sources | replacements


def page_files(rules: Rules, settings: Settings, facts: Mapping[str, Any]) -> Files:
    """`facts` holds phases, sealed, splits, base_categories, licences and generated."""
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters.update(_FILTERS)
    values = {**facts, "rules": rules, "settings": settings, "example": _example(rules, "any name")}
    values |= {"order_rule": order_rule, "award_rule": award_rule}
    weights = rules.captioning.weights
    metrics = (weights.cider, "CIDEr"), (weights.spice, "SPICE"), (weights.clipscore, "CLIPScore")
    values["caption_metrics"] = [(weight, name) for weight, name in metrics if weight]
    pages = _sources(settings)
    for name, source in pages.items():
        if isinstance(source, Path) and source.suffix == ".md":
            try:
                page = environment.from_string(read_text(source)).render(values)
                pages[name] = (page + TABLE_STYLE if _TABLE_RULE.search(page) else page).encode()
            except (jinja2.TemplateError, TypeError, ValueError) as error:
                line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
                raise MumuError(f"{source}{line} is not a valid Jinja template: {error}") from error
    return under("pages", pages)
