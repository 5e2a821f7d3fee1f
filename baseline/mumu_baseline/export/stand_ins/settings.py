"""Reads model/config.yaml without msgspec or PyYAML. An export writes it as JSON, which is YAML too."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

SETTINGS_FILE = "config.yaml"
COUNTED_SIZE = 224

# Their keys are names of tags or of heads, and not of settings.
_MAPPINGS = ("tags", "thresholds", "heads")


class Section(SimpleNamespace):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(vars(self)))

    def __replace__(self, **changes: Any) -> "Section":
        return Section(**vars(self) | changes)


Architecture = Category = OutputLimits = PredictOptions = Settings = Section


def _sections(value: Any) -> Any:
    if isinstance(value, dict):
        return Section(**{key: each if key in _MAPPINGS else _sections(each) for key, each in value.items()})
    return tuple(map(_sections, value)) if isinstance(value, list) else value


def read_settings(path: Path) -> Section:
    try:
        settings = _sections(json.loads(path.read_bytes()))
    except ValueError as error:
        raise ValueError(f"{path} has to stay in the form of JSON: {error}.") from error
    settings.tag_names = [f"{space}:{label}" for space, labels in settings.tags.items() for label in labels]
    return settings
