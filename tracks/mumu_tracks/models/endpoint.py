"""A model behind an OpenAI-compatible Chat Completions endpoint."""

import functools
import json
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec

from mumu_scoring.common.errors import MumuError, require
from mumu_tracks.context import ModelInfo
from mumu_tracks.messages import Generation, Prompt, Reply, RequestFailed, ServerFailed, ToolCall
from mumu_tracks.models.retrying import Retrier, TryAgain, retry_after_s

KEY_VARIABLES = ("MUMU_API_KEY", "OPENAI_API_KEY")
_NO_KEY = "EMPTY"
_TRIES_TO_FIRST_CONTACT = 4
_PASSING_STATUSES = (404, 408, 409, 425, 429)
_SHOWN_CHARACTERS = 300
_TOOLS_ARE_OFF = re.compile(
    r"tool.?choice|tools?\b.{0,40}(support|requir|enabl)|(support|enabl).{0,20}tool", re.I
)


class _Function(msgspec.Struct):
    function: ToolCall


class _Message(msgspec.Struct):
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None
    tool_calls: list[_Function] | None = None


class _Choice(msgspec.Struct):
    message: _Message = msgspec.field(default_factory=_Message)
    finish_reason: str | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]


class EndpointModel:
    """Asks `api_url` and no other address. `extra_body` adds request fields, and None removes one."""

    calls_tools = True

    def __init__(
        self,
        name: str,
        api_url: str,
        *,
        api_key: str | None = None,
        workers: int = 8,
        retries: int = 8,
        timeout_s: float = 600.0,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        if workers < 1 or retries < 0 or not timeout_s > 0:
            raise MumuError("--workers and --timeout must be above 0, and --retries at least 0.")
        self._url, query = _split_url(api_url)
        key = _find_key(api_key)
        self._secrets = [secret for secret in (key, *query.values()) if secret != _NO_KEY and len(secret) > 3]
        self._extra_body, self._retrier = dict(extra_body or {}), Retrier(retries)
        self._was_reached = self._has_answered = False
        self.workers = workers
        details = {"url": self._url} | ({"extra_body": self._extra_body} if extra_body else {})
        self.info = ModelInfo(name, "endpoint", details)
        self._openai = require("openai", "qa")
        self._client = self._openai.OpenAI(
            base_url=self._url,
            api_key=key,
            default_query=query,
            timeout=timeout_s,
            max_retries=0,
            # A redirect would carry the questions to an address that the user did not name.
            http_client=self._openai.DefaultHttpxClient(follow_redirects=False),
        )

    def ask(self, prompt: Prompt, generation: Generation) -> Reply:
        return self._retrier.call(functools.partial(self._request, self._body(prompt, generation)))

    def _body(self, prompt: Prompt, generation: Generation) -> dict[str, Any]:
        content: str | list[dict[str, Any]] = prompt.text
        if not all(isinstance(part, str) for part in prompt.parts):
            content = [
                {"type": "text", "text": part}
                if isinstance(part, str)
                else {"type": "image_url", "image_url": {"url": part.data_uri()}}
                for part in prompt.parts
            ]
        body = {
            "model": self.info.name,
            "messages": [{"role": "user", "content": content}],
            **msgspec.structs.asdict(generation),
            "tools": list(prompt.tools) or None,
            "stop": list(prompt.stop) or None,
            **self._extra_body,
        }
        return {field: value for field, value in body.items() if value is not None}

    def _request(self, body: dict[str, Any], tries: int) -> Reply:
        # Causes are cut off with `from None`: the client's errors can quote the key.
        try:
            # The plain post() spares the client's checks of each field, which cost more than the request.
            content = self._client.post("/chat/completions", body=body, cast_to=bytes)
        except self._openai.APIStatusError as error:
            self._was_reached = True
            raise self._refusal(error.response, offered_tools="tools" in body) from None
        except self._openai.APIConnectionError as error:
            raise self._silence(error.__cause__ or error, tries) from None
        self._was_reached = self._has_answered = True
        return self._reply(content)

    def _silence(self, cause: BaseException, tries: int) -> Exception:
        reason = self._shown(str(cause)) or type(cause).__name__
        never_reached = type(cause).__name__ in ("ConnectError", "ConnectTimeout") and not self._was_reached
        if never_reached and tries >= min(_TRIES_TO_FIRST_CONTACT, self._retrier.retries + 1):
            return MumuError(f"Cannot reach {self._url}: {reason}. Start the server, or correct --api-url.")
        return TryAgain(ServerFailed(f"no reply from the server: {reason}"))

    def _refusal(self, response: Any, offered_tools: bool) -> Exception:
        status = response.status_code
        reason = f"HTTP {status}: {self._shown(response.text)}"
        # After a first answer the key and the address are right, and a 403 is a content filter's.
        first = not self._has_answered
        if status == 401 or (first and status == 403):
            advice = f"Give a valid key in {KEY_VARIABLES[0]} or with --api-key."
        elif status < 400 or (first and status in (404, 405)):
            advice = "Check --model, and --api-url, which usually ends in /v1."
        elif first and offered_tools and _TOOLS_ARE_OFF.search(response.text):
            advice = "Turn tool calls on in the server, or ask for the bare letter with --no-tools."
        elif status >= 500 or status in _PASSING_STATUSES:
            return TryAgain(ServerFailed(reason), retry_after_s(response.headers))
        else:
            return RequestFailed(reason)
        return MumuError(f"{self._url} answered {reason}\n  {advice}")

    def _reply(self, content: bytes) -> Reply:
        try:
            # The standard parser, because a reply that is cut inside an emoji ends in half a surrogate pair.
            choice = msgspec.convert(json.loads(content), _Completion).choices[0]
        except (ValueError, IndexError, msgspec.ValidationError):
            shown = self._shown(content.decode(errors="replace")) or "an empty body"
            raise TryAgain(ServerFailed(f"the server sent no chat completion: {shown}")) from None
        text = choice.message.content or choice.message.refusal or ""
        if isinstance(text, list):
            text = "".join(str(part.get("text", "")) for part in text if part.get("type") == "text")
        calls = tuple(call.function for call in choice.message.tool_calls or ())
        # A model that thought until its tokens ran out, or that was filtered, would do the same again.
        if not text.strip() and not calls and choice.finish_reason not in ("length", "content_filter"):
            raise TryAgain(RequestFailed("the reply was empty"))
        return Reply(text, calls, truncated=choice.finish_reason == "length")

    def _shown(self, text: str) -> str:
        """A server's words, fit for a message or a file. Some servers echo the key."""
        for secret in self._secrets:
            text = text.replace(secret, "***").replace(json.dumps(secret)[1:-1].replace("/", "\\/"), "***")
        return " ".join(text.split())[:_SHOWN_CHARACTERS]


def _split_url(api_url: str) -> tuple[str, dict[str, str]]:
    """The base address, which is recorded, and the query, which may hold a key and is not."""
    try:
        parts = urlsplit(api_url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise MumuError("--api-url must be a whole address, such as http://127.0.0.1:8000/v1.")
    if "@" in parts.netloc:
        raise MumuError(f"--api-url must not hold a password. Give the key in {KEY_VARIABLES[0]}.")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return f"{parts.scheme}://{parts.netloc}{path}", dict(parse_qsl(parts.query))


def _find_key(given: str | None) -> str:
    keys = (key.strip() for key in (given, *map(os.environ.get, KEY_VARIABLES)) if key)
    key = next(filter(None, keys), _NO_KEY)
    if not key.isascii() or not key.isprintable():
        raise MumuError("The API key holds a line break or a character outside ASCII. Copy it again.")
    return key
