"""A model behind an OpenAI-compatible Chat Completions endpoint."""

import itertools
import json
import logging
import math
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec

from mumu_scoring.common.errors import MumuError, require
from mumu_scoring.common.retries import TransientError, retry_after_s, with_retries
from mumu_tracks.context import ModelInfo
from mumu_tracks.messages import (
    CUT_OFF_ENDS,
    FAILED_ENDS,
    Generation,
    Prompt,
    Reply,
    RequestFailed,
    ServerFailed,
    ToolCall,
)

logger = logging.getLogger(__name__)

KEY_VARIABLE, OPENAI_KEY_VARIABLE = "MUMU_API_KEY", "OPENAI_API_KEY"
_OPENAI_URL = re.compile(r"https://([a-z]+\.)?api\.openai\.com(:443)?(/|$)", re.I)
_NO_KEY = "EMPTY"
_TRIES_TO_FIRST_CONTACT = 4
_PASSING_STATUSES = (404, 408, 409, 425, 429)
_SHOWN_CHARACTERS = 300
_MAX_RETRY_AFTER_S = 900.0
_WAIT_WORTH_A_NOTICE_S = 4.0
_SECONDS_BETWEEN_NOTICES = 20.0
_UNSUPPORTED = re.compile(r"unsupported|not (be )?(support|permit|allow)|unrecogni[sz]ed|unknown", re.I)
_FOR_REASONING_MODELS = "--rename-param max_tokens=max_completion_tokens --drop-param temperature,stop"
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
    error: Any = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]


class EndpointModel:
    """Asks `api_url` and no other address.

    `extra_body` adds or replaces request fields. `drop_params` and `rename_params` apply after it.
    """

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
        drop_params: Sequence[str] = (),
        rename_params: Mapping[str, str] | None = None,
    ) -> None:
        if workers < 1 or retries < 0 or not timeout_s > 0:
            raise MumuError("--workers and --timeout must be above 0, and --retries at least 0.")
        self._url, query = _split_url(api_url)
        is_openai = bool(_OPENAI_URL.match(self._url))
        key = _find_key(api_key, is_openai)
        self._secrets = [secret for secret in (key, *query.values()) if secret != _NO_KEY and len(secret) > 3]
        self._extra_body, self._renamed = dict(extra_body or {}), dict(rename_params or {})
        self._dropped = sorted({drop_params} if isinstance(drop_params, str) else set(drop_params))
        fields = [*Generation.__struct_fields__, "stop", "tools", *self._extra_body]
        for field in {*self._dropped, *self._renamed}.difference(fields):
            raise MumuError(f'"{field}" cannot be dropped or renamed. Choose from: {", ".join(fields)}.')
        self._retries, self._last_notice = retries, -math.inf
        self.calls_tools = "tools" not in self._dropped
        self._was_reached = self._has_answered = False
        self.workers = workers
        edits = {"extra_body": self._extra_body, "drop_params": self._dropped, "rename_params": self._renamed}
        details = {"url": self._url} | {name: edit for name, edit in edits.items() if edit}
        self.info = ModelInfo(name, "endpoint", details)
        self._openai = require("openai", "qa")
        self._client = self._openai.OpenAI(
            base_url=self._url,
            api_key=key,
            default_query=query,
            default_headers=None if is_openai else _without_openai_account(key, self._openai.Omit()),
            timeout=timeout_s,
            max_retries=0,
            # A redirect would carry the questions to an address that the user did not name.
            http_client=self._openai.DefaultHttpxClient(follow_redirects=False),
        )

    def ask(self, prompt: Prompt, generation: Generation) -> Reply:
        body, tries = self._body(prompt, generation), itertools.count(1)
        try:
            return with_retries(lambda: self._request(body, next(tries)), self._retries, self._before_wait)
        except TransientError as trouble:
            kind = ServerFailed if isinstance(trouble.reason, ServerFailed) else RequestFailed
            raise kind(f"{trouble} (tries: {self._retries + 1})") from None

    def _before_wait(self, trouble: TransientError, seconds: float) -> None:
        if seconds > _MAX_RETRY_AFTER_S:
            raise MumuError(
                f"The server asks for a wait of {seconds / 60:,.0f} minutes ({trouble}). "
                "Run the same command then, and it resumes."
            ) from None
        if seconds >= _WAIT_WORTH_A_NOTICE_S and time.time() - self._last_notice > _SECONDS_BETWEEN_NOTICES:
            self._last_notice = time.time()
            logger.info("Trying again in %.0f s after: %s", seconds, trouble)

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
        sent = (field for field, value in body.items() if value is not None and field not in self._dropped)
        return {self._renamed.get(field, field): body[field] for field in sent}

    def _request(self, body: dict[str, Any], tries: int) -> Reply:
        # Causes are cut off with `from None`: the client's errors can quote the key.
        try:
            # The plain post() spares the client's checks of each field, which cost more than the request.
            content = self._client.post("/chat/completions", body=body, cast_to=bytes)
        except self._openai.APIStatusError as error:
            self._was_reached = True
            raise self._refusal(error.response, body) from None
        except self._openai.APIConnectionError as error:
            raise self._silence(error.__cause__ or error, tries) from None
        self._was_reached = self._has_answered = True
        return self._reply(content)

    def _silence(self, cause: BaseException, tries: int) -> Exception:
        reason = self._shown(str(cause)) or type(cause).__name__
        never_reached = type(cause).__name__ in ("ConnectError", "ConnectTimeout") and not self._was_reached
        if never_reached and tries >= min(_TRIES_TO_FIRST_CONTACT, self._retries + 1):
            return MumuError(f"Cannot reach {self._url}: {reason}. Start the server, or correct --api-url.")
        return TransientError(ServerFailed(f"no reply from the server: {reason}"))

    def _refusal(self, response: Any, body: dict[str, Any]) -> Exception:
        status = response.status_code
        reason = f"HTTP {status}: {self._shown(response.text)}"
        # After a first answer the key and the address are right, and a 403 is a content filter's.
        first = not self._has_answered
        if status == 401 or (first and status == 403):
            advice = f"Give a valid key in {KEY_VARIABLE}. {OPENAI_KEY_VARIABLE} is sent to OpenAI alone."
        elif status == 402 or (status == 429 and "insufficient_quota" in response.text):
            advice = "The account is out of credit. Add some, and the same command resumes."
        elif status < 400 or (first and status in (404, 405)):
            advice = "Check --model, and --api-url, which usually ends in /v1."
        elif first and status in (400, 422) and (field := _unsupported_field(response.text, body)):
            field = next((old for old, new in self._renamed.items() if new == field), field)
            advice = (
                f"Leave it out with --drop-param {field}, or rename it with --rename-param {field}=NAME.\n"
                f"  OpenAI's reasoning models need {_FOR_REASONING_MODELS}, and a high --max-tokens.\n"
                "  For a judge, the flags are --judge-drop-param and --judge-rename-param."
            )
        elif first and "tools" in body and _TOOLS_ARE_OFF.search(response.text):
            advice = "Turn tool calls on in the server, or ask for the bare letter with --no-tools."
        elif status >= 500 or status in _PASSING_STATUSES:
            return TransientError(ServerFailed(reason), retry_after_s(response.headers))
        else:
            return RequestFailed(reason)
        return MumuError(f"{self._url} answered {reason}\n  {advice}")

    def _reply(self, content: bytes) -> Reply:
        try:
            # The standard parser, because a reply that is cut inside an emoji ends in half a surrogate pair.
            choice = msgspec.convert(json.loads(content), _Completion).choices[0]
        except (ValueError, IndexError, msgspec.ValidationError):
            shown = self._shown(content.decode(errors="replace")) or "an empty body"
            raise TransientError(ServerFailed(f"the server sent no chat completion: {shown}")) from None
        ending = (choice.finish_reason or "").lower()
        if choice.error or ending in FAILED_ENDS:
            reason = self._shown(str(choice.error or ending))
            raise TransientError(ServerFailed(f"the server broke off its reply: {reason}"))
        text = choice.message.content or choice.message.refusal or ""
        if isinstance(text, list):
            text = "".join(str(part.get("text", "")) for part in text if part.get("type") == "text")
        calls = tuple(call.function for call in choice.message.tool_calls or ())
        # A model that thought until its tokens ran out, or that was filtered, would do the same again.
        if not text.strip() and not calls and ending not in (*CUT_OFF_ENDS, "content_filter"):
            raise TransientError(RequestFailed("the reply was empty"))
        return Reply(text, calls, truncated=ending in CUT_OFF_ENDS)

    def _shown(self, text: str) -> str:
        """A server's words, fit for a message or a file. Some servers echo the key."""
        for secret in self._secrets:
            text = text.replace(secret, "***").replace(json.dumps(secret)[1:-1].replace("/", "\\/"), "***")
        return " ".join(text.split())[:_SHOWN_CHARACTERS]


def _unsupported_field(refusal: str, body: Mapping[str, Any]) -> str | None:
    optional = (field for field in body if field not in ("model", "messages", "tools"))
    named = (field for field in optional if re.search(rf"(?<![\w.]){re.escape(field)}(?![a-z_])", refusal))
    return next(named, None) if _UNSUPPORTED.search(refusal) else None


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
        raise MumuError(f"--api-url must not hold a password. Give the key in {KEY_VARIABLE}.")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return f"{parts.scheme}://{parts.netloc}{path}", dict(parse_qsl(parts.query))


def _without_openai_account(key: str, omit: object) -> dict[str, Any]:
    """Overrides for the headers that OpenAI's client fills in from its own environment variables."""
    custom = [
        line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
    ]
    names = ["OpenAI-Organization", "OpenAI-Project", *filter(None, custom)]
    return {name: omit for name in names if name.lower() != "authorization"} | {
        "Authorization": f"Bearer {key}"
    }


def _find_key(given: str | None, is_openai: bool) -> str:
    variables = (KEY_VARIABLE, OPENAI_KEY_VARIABLE) if is_openai else (KEY_VARIABLE,)
    keys = (key.strip() for key in (given, *map(os.environ.get, variables)) if key)
    key = next(filter(None, keys), _NO_KEY)
    if not key.isascii() or not key.isprintable():
        raise MumuError("The API key holds a line break or a character outside ASCII. Copy it again.")
    return key
