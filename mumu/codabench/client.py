"""Codabench's REST API. The token goes to the platform's own address and nowhere else."""

import email.utils
import ipaddress
import logging
import zipfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import urlsplit

import httpx
import msgspec

from mumu.codabench.records import FINISHED
from mumu.codabench.resources import Competition, DataSet, Details, PhaseInfo, Upload
from mumu_scoring.common.atomic import atomic_file
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.retries import TransientError, retry_after_s, with_retries
from mumu_scoring.common.textfiles import convert

logger = logging.getLogger(__name__)
T = TypeVar("T")

_TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_MAX_WAIT_S = 900
POLL_S = 2.0
_LOGIN = "/api/api-token-auth/"
_TIMEOUT = httpx.Timeout(120, connect=20)


class RefusedError(MumuError):
    """The server answered, and asking again would not change that."""


class Uploaded(NamedTuple):
    key: str
    status_id: int | None
    """Names the unpacking of a bundle."""


class _Page(msgspec.Struct):
    results: list[Upload]
    next: str | None = None


class _Slot(msgspec.Struct):
    key: str
    sassy_url: str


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
        self.clock = datetime.now(UTC)
        """The server's time at its last answer."""
        self.retries = retries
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
        account = {"username": username, "password": password}
        self._api.headers.update(_authorization(self.ask("POST", _LOGIN, _Login, json=account).token))

    def competition(self, number: int) -> Competition:
        return self.ask("GET", f"/api/competitions/{number}/", Competition)

    def organized_competition(self, number: int) -> Competition:
        competition = self.competition(number)
        if competition.secret_key is None:
            raise MumuError(f"Your account does not organize competition {number}.")
        return competition

    def page_of(self, competition: int) -> str:
        return str(self.address.join(f"/competitions/{competition}/"))

    def username(self) -> str:
        return str(self.ask("GET", "/api/my_profile/", dict)["username"])

    def phases(self, competition: int) -> list[PhaseInfo]:
        return self.competition(competition).phases

    def uploads(self, phase: int) -> Iterator[Upload]:
        """A phase's submissions. Some releases of Codabench send them in pages, and others at once."""
        query = httpx.QueryParams(phase=phase)
        asked = set()
        while str(query) not in asked:
            asked.add(str(query))
            answer = self.ask("GET", "/api/submissions/", object, params=query)
            rows = {"results": answer} if isinstance(answer, list) else answer
            page = convert(rows, _Page, "Codabench's list of submissions")
            yield from page.results
            if not page.next:
                return
            # Behind a proxy, the link names another host. Its query is all that is needed.
            query = httpx.QueryParams(page.next.partition("?")[2]).set("phase", phase)
        raise MumuError("Codabench's pages of submissions run in a circle, so the list may be incomplete.")

    def details(self, upload: int) -> Details:
        return self.ask("GET", f"/api/submissions/{upload}/get_details/", Details)

    def stored_name(self, upload: Upload) -> str:
        """The storage's key of the ZIP. A rerun adds a row that has the same one."""
        return urlsplit(self.details(upload.id).data_file).path

    def download(self, upload: Upload, path: Path | None) -> datetime | None:
        """Save the ZIP, if there is a `path`, and return when the storage received it."""
        # The worker unpacked it, so a broken copy is ours, and must not cost the team its place.
        is_zip = upload.status == FINISHED
        return self.fetch(self.details(upload.id).data_file, path, f"submission {upload.id}", is_zip=is_zip)

    def download_data_set(self, data: DataSet, path: Path) -> None:
        """As any visitor can."""
        self.fetch(f"/datasets/download/{data.key}/", path, f"the {data.type} {data.key}")

    def fetch(self, link: str, path: Path | None, what: str, *, is_zip: bool = False) -> datetime | None:
        """Download without the token. The link is signed, so messages show only `what`."""

        def attempt() -> datetime | None:
            with self._storage.stream("GET", self.address.join(link)) as response:
                _check_storage(response, what)
                if path is not None:
                    with atomic_file(path) as scratch:
                        with scratch.open("wb") as file:
                            file.writelines(response.iter_bytes())
                        if is_zip and not zipfile.is_zipfile(scratch):
                            raise TransientError("what arrived is not a whole ZIP")
                return _header_time(response, "Last-Modified")

        return self._with_retries(attempt, f"The download of {what}", self.retries)

    def upload_data_set(self, path: Path, kind: str, **fields: Any) -> Uploaded:
        """Store a ZIP under its file's name. Codabench starts to unpack one that is a bundle."""
        size = path.stat().st_size
        request = {"type": kind, "request_sassy_file_name": path.name, "file_name": path.name[-64:]}
        slot = self.ask("POST", "/api/datasets/", _Slot, json=request | {"file_size": size} | fields)
        # The link is signed for this type. Azure needs the last header, and other storages ignore it.
        headers = {
            "Content-Type": "application/zip",
            "Content-Length": str(size),
            "x-ms-blob-type": "BlockBlob",
        }

        def attempt() -> None:
            with path.open("rb") as file:
                link = self.address.join(slot.sassy_url)
                _check_storage(self._storage.put(link, content=file, headers=headers), path.name)

        self._with_retries(attempt, f"The upload of {path.name}", self.retries)
        done = self.ask(
            "PUT", f"/api/datasets/completed/{slot.key}/", dict, once=kind == "competition_bundle"
        )
        return Uploaded(slot.key, done.get("status_id"))

    def submit(self, competition: int, phase: int, path: Path, **fields: Any) -> int:
        """Upload a ZIP to a phase as the web page does, and return the submission's id."""
        key = self.upload_data_set(path, "submission", competition=competition).key
        request = {"data": key, "phase": phase} | fields
        return int(self.ask("POST", "/api/submissions/", dict, once=True, json=request)["id"])

    def ask(self, method: str, path: str, answer_type: type[T], *, once: bool = False, **options: Any) -> T:
        """One call of the API. `once` is for a call that would do its work again if it were repeated."""

        def attempt() -> httpx.Response:
            return _raise_if_transient(self._api.request(method, path, **options))

        what = f"{method} {self.address.join(path)}"
        response = self._with_retries(attempt, what, 0 if once else self.retries)
        if not response.is_success:
            raise RefusedError(f"{what} answered {response.status_code}. {_advice(response)}".strip())
        self.clock = _header_time(response, "Date") or datetime.now(UTC)
        try:
            answer = response.json() if response.status_code != 204 else {}
        except ValueError as error:
            raise MumuError(f"{what} sent no JSON. Is this the address of a Codabench server?") from error
        return convert(answer, answer_type, f"The answer to {what}")

    def _with_retries(self, attempt: Callable[[], T], what: str, retries: int) -> T:
        def checked() -> T:
            try:
                return attempt()
            except (httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.TooManyRedirects) as error:
                raise MumuError(f"{what} failed: Codabench gave a link that leads nowhere.") from error
            except httpx.RequestError as error:
                raise TransientError(str(error).rstrip(".") or type(error).__name__) from error

        def announce(error: TransientError, wait_s: float) -> None:
            if wait_s > _MAX_WAIT_S:
                raise TransientError(f"{error}, and the server asks for a wait of {wait_s / 60:,.0f} minutes")
            logger.info("%s failed (%s). Trying again in %.1f s.", what, error, wait_s)

        try:
            return with_retries(checked, retries, announce)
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


def _check_storage(response: httpx.Response, what: str) -> None:
    if not _raise_if_transient(response).is_success:
        raise RefusedError(f"Codabench's storage answered {response.status_code} for {what}.")


def _header_time(response: httpx.Response, name: str) -> datetime | None:
    parts = email.utils.parsedate_tz(response.headers.get(name, ""))
    return datetime.fromtimestamp(email.utils.mktime_tz(parts), UTC) if parts else None


def _advice(response: httpx.Response) -> str:
    if response.is_redirect:
        return "That is a redirect, which the token does not follow. Give the server's final address."
    if response.request.url.path == _LOGIN:
        return "Check the user name and the password."
    if response.status_code in (401, 403):
        return "Check the token, and that its account organizes this competition."
    if response.status_code == 400 and response.request.method != "GET":
        return " ".join(response.text.split())[:500]
    if response.status_code in (400, 404):
        return "Check the id, and that your account organizes this competition."
    return ""
