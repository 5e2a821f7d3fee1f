"""What is sent to a model, and what comes back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from mumu_tracks.files.pictures import Picture

# Values of `finish_reason`. Servers name a normal end in many ways, and these in few.
FAILED_ENDS = ("error", "abort", "insufficient_system_resource")
CUT_OFF_ENDS = ("length", "model_length", "max_tokens")


@dataclass(frozen=True)
class Prompt:
    """One user turn."""

    parts: tuple[str | Picture, ...]
    tools: tuple[Mapping[str, Any], ...] = ()
    """Function tools, in the form of the Chat Completions API."""
    stop: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


class Generation(msgspec.Struct, frozen=True, kw_only=True):
    max_tokens: int | None = None
    """None takes the protocol's default."""
    temperature: float | None = 0.0
    """None sends none, which leaves it to the server."""
    seed: int | None = None


class ToolCall(msgspec.Struct, frozen=True):
    name: str
    arguments: Any = None
    """A JSON text or its value. It is kept as the model gave it, even if it is malformed."""


@dataclass(frozen=True)
class Reply:
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    truncated: bool = False
    """The reply ran into the token limit."""


class RequestFailed(Exception):
    """One question got no reply. The run goes on, and the next run asks that question again."""


class ServerFailed(RequestFailed):
    """The fault is the server's and not the question's, so the next question may well fail too."""
