"""Errors whose message is meant for the user. The command line prints them without a traceback."""

import importlib
from types import ModuleType

NOT_TO_BLAME = "The submission is not to blame."


class MumuError(Exception):
    """A wrong call, or input that cannot be used. The message names the cause and the way out."""

    exit_status = 2


class OrganizerError(MumuError):
    """Scoring failed for a reason that the submission has no part in: no Java, a damaged reference."""


class SubmissionError(MumuError):
    """The submission is at fault."""

    exit_status = 1


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MumuError(
            f"This needs the package {error.name}. Install it with: pip install 'mumu[{extra}]'"
        ) from error
