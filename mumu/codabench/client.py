"""Codabench's REST API. The token goes to the platform's own address and nowhere else."""

import datetime
import ipaddress
import logging
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx
import msgspec

from mumu_scoring.common.atomic import atomic_file
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.retries import TransientError, retry_after_s, with_retries
from mumu_scoring.common.textfiles import convert

logger = logging.getLogger(__name__)
T = TypeVar("T")

_TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_LONGEST_WAIT_S = 900
_TIMEOUT = httpx.Timeout(120, connect=20)


class Upload(msgspec.Struct, frozen=True):
    """A row of /api/submissions/."""

    id: int
    owner: str
    created_when: datetime.datetime
    status: str
    phase: int
    fact_sheet_answers: Any = None
    parent: int | None = None
    is_soft_deleted: bool = False


class PhaseInfo(msgspec.Struct, frozen=True):
    id: int
    name: str
    status: str | None = None


class _Competition(msgspec.Struct):
    phases: list[PhaseInfo]


class _Page(msgspec.Struct):
    results: list[Upload]
    next: str | None = None


class _Details(msgspec.Struct):
    data_file: str


class _Login(msgspec.Struct):
    token: str


def platform_address(url: str) -> httpx.URL:
    """Parse the platform's address, and refuse one that would send the token unencrypted."""
    try:
        address = httpx.URL(url.strip())
    except httpx.InvalidURL as error:
        raise MumuError(f'"{url}" is no web address: {error}.') from error
    if address.scheme not in ("http", "https") or not address.host or address.userinfo:
        raise MumuError("Give Codabench's address as https://HOST, without a user name or password.")
    if address.scheme == "http" and not _is_loopback(address.host):
        raise MumuError(f"{address.host} would get your token unencrypted. Use its https:// address.")
    # People paste the address of their competition's page.
    return address.copy_with(path="/", query=None, fragment=None)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Platform:
    """A connection to one Codabench server, for use in a `with` block."""

    def __init__(self, url: str, token: str | None = None, *, retries: int = 5) -> None:
        self.address = platform_address(url)
        self._retries = retries
        headers = {"Accept": "application/json"} | (_authorization(token) if token else {})
        # Only fixed paths go through the client that holds the token, and it follows no redirect.
        # A proxy from the environment could read it, unless the connection is encrypted.
        encrypted = self.address.scheme == "https"
        self._api = httpx.Client(
            base_url=self.address, headers=headers, timeout=_TIMEOUT, trust_env=encrypted
        )
        self._storage = httpx.Client(follow_redirects=True, timeout=_TIMEOUT, trust_env=encrypted)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._api.close()
        self._storage.close()

    def log_in(self, username: str, password: str) -> None:
        answer = self._ask("POST", "/api/api-token-auth/", json={"username": username, "password": password})
        self._api.headers.update(_authorization(convert(answer, _Login, "Codabench's answer").token))

    def phases(self, competition: int) -> list[PhaseInfo]:
        answer = self._ask("GET", f"/api/competitions/{competition}/")
        return convert(answer, _Competition, "Codabench's competition").phases

    def uploads(self, phase: int) -> Iterator[Upload]:
        """A phase's submissions. Some releases of Codabench send them in pages, and others at once."""
        query = httpx.QueryParams(phase=phase)
        asked = set()
        while str(query) not in asked:
            asked.add(str(query))
            answer = self._ask("GET", "/api/submissions/", params=query)
            rows = {"results": answer} if isinstance(answer, list) else answer
            page = convert(rows, _Page, "Codabench's list of submissions")
            yield from page.results
            if not page.next:
                return
            # Behind a proxy, the link names another host. Its query is all that is needed.
            query = httpx.QueryParams(page.next.partition("?")[2]).set("phase", phase)
        raise MumuError("Codabench's pages of submissions run in a circle, so the list may be incomplete.")

    def _link(self, upload: Upload) -> str:
        answer = self._ask("GET", f"/api/submissions/{upload.id}/get_details/")
        return convert(answer, _Details, f"The details of submission {upload.id}").data_file

    def stored_name(self, upload: Upload) -> str:
        """Where Codabench keeps the ZIP. A rerun adds a row that has the same one."""
        return self._link(upload).partition("?")[0]

    def download(self, upload: Upload, path: Path) -> None:
        link = self._link(upload)

        def attempt() -> None:
            with self._storage.stream("GET", self.address.join(link)) as response:
                _raise_if_transient(response)
                if response.status_code != 200:
                    raise MumuError(f"Codabench's storage answered {response.status_code}.")
                with atomic_file(path) as scratch:
                    with scratch.open("wb") as file:
                        file.writelines(response.iter_bytes())
                    # The worker unpacked it, so a broken copy is ours, and must not cost the team its place.
                    if upload.status == "Finished" and not zipfile.is_zipfile(scratch):
                        raise TransientError("what arrived is not a whole ZIP")

        # The link is signed, so no message shows it.
        self._with_retries(attempt, f"The download of submission {upload.id}")

    def _ask(self, method: str, path: str, **options: Any) -> Any:
        def attempt() -> httpx.Response:
            return _raise_if_transient(self._api.request(method, path, **options))

        what = f"{method} {self.address.join(path)}"
        response = self._with_retries(attempt, what)
        if response.status_code != 200:
            raise MumuError(f"{what} answered {response.status_code}. {_advice(response)}".strip())
        try:
            return response.json()
        except ValueError as error:
            raise MumuError(f"{what} sent no JSON. Is this the address of a Codabench server?") from error

    def _with_retries(self, attempt: Callable[[], T], what: str) -> T:
        def once() -> T:
            try:
                return attempt()
            except (httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.TooManyRedirects) as error:
                raise MumuError(f"{what} failed: Codabench gave a link that leads nowhere.") from error
            except httpx.RequestError as error:
                raise TransientError(str(error).rstrip(".") or type(error).__name__) from error

        def announce(error: TransientError, wait_s: float) -> None:
            if wait_s > _LONGEST_WAIT_S:
                raise TransientError(f"{error}, and the server asks for a wait of {wait_s / 60:,.0f} minutes")
            logger.info("%s failed (%s). Trying again in %.1f s.", what, error, wait_s)

        try:
            return with_retries(once, self._retries, announce)
        except TransientError as error:
            raise MumuError(f"{what} failed: {error}. Run the command again to resume.") from error


def _authorization(token: str) -> dict[str, str]:
    token = token.strip().removeprefix("Token ").strip()
    if not (token.isascii() and token.isalnum()):
        raise MumuError("The token must be letters and digits only. Copy it again, without quotes.")
    return {"Authorization": f"Token {token}"}


def _raise_if_transient(response: httpx.Response) -> httpx.Response:
    if response.status_code in _TRANSIENT_STATUSES:
        raise TransientError(f"status {response.status_code}", retry_after_s(response.headers))
    return response


def _advice(response: httpx.Response) -> str:
    if response.is_redirect:
        return "That is a redirect, which the token does not follow. Give the server's final address."
    if response.request.method == "POST":
        return "Check the user name and the password."
    if response.status_code in (401, 403):
        return "Check the token, and that its account organizes this competition."
    if response.status_code in (400, 404):
        return "Check the id, and that your account organizes this competition."
    return ""
