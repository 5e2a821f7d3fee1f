"""What programs may rely on, as words for each public name. Run this to record new ones."""

import importlib
import inspect
import re
from pathlib import Path

import typer

from mumu.cli import _build_app

RECORD = Path(__file__).with_suffix(".txt")
MANUAL = Path(__file__).parents[2] / "docs"
MODULES = (
    "mumu.bundle",
    "mumu.reproduce",
    "mumu_baseline",
    "mumu_data",
    "mumu_ingestion",
    "mumu_scoring",
    "mumu_scoring.reproduction",
    "mumu_tracks",
)


def argument_words(function):
    """Each name with its position. A new required argument changes the first word, and so breaks too."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []
    required = sum(each.default is each.empty for each in parameters)
    return [f"required={required}"] + [
        each.name if each.kind is each.KEYWORD_ONLY else f"{place}:{each.name}"
        for place, each in enumerate(parameters)
    ]


def _python_names():
    """Those of each `__all__`, and their members, that the manual shows as code."""
    pages = "".join(page.read_text() for page in MANUAL.rglob("*.md"))
    shown = set(re.findall(r"\w+", " ".join(re.findall(r"(?s)```python.*?```|`[^`\n]+`", pages))))
    for module in map(importlib.import_module, MODULES):
        for name in shown.intersection(module.__all__):
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", argument_words(value)
            for member, content in vars(value).items() if inspect.isclass(value) else ():
                if member in shown and isinstance(content, property | type(argument_words)):
                    yield f"{module.__name__}.{name}.{member}", argument_words(content)


def _commands(command, name):
    options = [each for each in command.params if each.param_type_name == "option"]
    flags = [flag for option in options for flag in (*option.opts, *option.secondary_opts)]
    yield name, [f"required={sum(each.required for each in command.params)}", *flags]
    for child, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(subcommand, f"{name}/{child}")


def current():
    return dict([*_python_names(), *_commands(typer.main.get_command(_build_app(None)), "mumu")])


def recorded():
    """A name has one line for each form that it has had."""
    promised = {}
    for name, *words in map(str.split, RECORD.read_text().splitlines()):
        promised.setdefault(name, []).extend(words)
    return promised


def broken(promised, found):
    lost = {name: sorted(set(words) - set(found.get(name, ()))) for name, words in promised.items()}
    return {name: words for name, words in lost.items() if words or name not in found}


if __name__ == "__main__":
    now = current()
    if lost := broken(recorded(), now):
        raise SystemExit(f"These would break a released program: {lost}")
    lines = {*RECORD.read_text().splitlines(), *(" ".join([name, *words]) for name, words in now.items())}
    RECORD.write_text("".join(f"{line}\n" for line in sorted(lines)))
