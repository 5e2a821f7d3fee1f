"""Finding, fetching and checking the jars. They are GPL and AGPL, so MUMU carries none of them."""

import importlib.util
import logging
import os
import shutil
import subprocess
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mumu_scoring.common.atomic import PARTIAL_SUFFIX, atomic_file, remove
from mumu_scoring.common.errors import OrganizerError
from mumu_scoring.common.files import file_digest
from mumu_scoring.common.lock import locked
from mumu_scoring.common.project_files import cache_folder

logger = logging.getLogger(__name__)

_DOWNLOAD_TIMEOUT_S = 3600
_DOWNLOAD_PREFIX = ".download-"
_STANFORD_SITE = "https://nlp.stanford.edu/software"


@dataclass(frozen=True)
class Jar:
    name: str
    sha256: str
    coordinates: str = ""

    def is_at(self, path: Path) -> bool:
        try:
            status = path.stat()
            return _sha256(path, status.st_ino, status.st_size, status.st_ctime_ns) == self.sha256
        except OSError:
            return False

    @property
    def cached(self) -> Path:
        return cache_folder() / "jars" / self.name

    @property
    def in_maven_repository(self) -> Path:
        group, artifact, version = self.coordinates.split(":")[:3]
        home = Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home fails for a user without one)
        return home.joinpath(".m2", "repository", *group.split("."), artifact, version, self.name)


_TOKENIZER = Jar(
    "tokenizer/stanford-corenlp-3.4.1.jar", "2fcb91bb7a111f93d71e264f4ee0e3afd19ba0dde6d21b38605088df9e940399"
)
_SPICE = Jar("spice/spice-1.0.jar", "6c6a73ae6dd108667047c1818707590413934dcb9f1a62cef6469059b41b3d59")
CORENLP = (
    Jar(
        "stanford-corenlp-3.6.0.jar",
        "d341d5863276f55782c5ef73212222d6b3b48e02ae1951ab6de7618d28b12742",
        "edu.stanford.nlp:stanford-corenlp:3.6.0",
    ),
    Jar(
        "stanford-corenlp-3.6.0-models.jar",
        "d285157bd7887ee3018094b5dbae092e49088b023361ccdb550ee1daf9b2c9bd",
        "edu.stanford.nlp:stanford-corenlp:3.6.0:jar:models",
    ),
)
_SPICE_LIBRARIES = (
    "ejml-0.23.jar",
    "slf4j-api-1.7.12.jar",
    "slf4j-simple-1.7.21.jar",
    "guava-19.0.jar",
    "json-simple-1.1.1.jar",
    "Meteor-1.5.jar",
    "SceneGraphParser-1.0.jar",
)


def tokenizer_jar() -> Path:
    return _from_pycocoevalcap(_TOKENIZER)


def spice_jars() -> list[Path]:
    """SPICE's class path. Nothing is downloaded."""
    corenlp = [_find(jar) for jar in CORENLP]
    if None in corenlp:
        damaged = [
            jar.cached for jar, path in zip(CORENLP, corenlp, strict=True) if not path and jar.cached.exists()
        ]
        fault = f"{damaged[0]} is damaged" if damaged else f"it is not in {cache_folder()}"
        raise OrganizerError(
            f"SPICE needs CoreNLP 3.6.0, and {fault}. "
            "Run `mumu setup`, or point MUMU_CACHE at a cache that has it."
        )
    libraries = [_stock_libraries() / name for name in _SPICE_LIBRARIES]
    # CoreNLP comes first: SPICE's manifest also names a copy beside it, which may be another.
    return [*filter(None, corenlp), _from_pycocoevalcap(_SPICE), *libraries]


def ensure_corenlp() -> None:
    """Install CoreNLP unless a good copy is within reach."""
    if not all(map(_find, CORENLP)):
        install_corenlp()


def install_corenlp(folder: Path | None = None) -> None:
    """Put CoreNLP into the cache: from `folder`, or else from this machine, Maven or Stanford's site."""
    if folder is not None:
        sources = {jar: _in_named_folder(jar, folder) for jar in CORENLP}
    else:
        sources = {jar: path for jar in CORENLP if (path := _find(jar))}
    if all(jar.is_at(jar.cached) for jar in CORENLP):
        return
    jars = CORENLP[0].cached.parent
    try:
        jars.mkdir(parents=True, exist_ok=True)
        with locked(jars / ".lock", jars, wait_s=-1):
            for abandoned in [*jars.glob(f"{_DOWNLOAD_PREFIX}*"), *jars.glob(f".*{PARTIAL_SUFFIX}")]:
                remove(abandoned)
            for jar, path in sources.items():
                _keep(jar, path)
            if not all(jar.is_at(jar.cached) for jar in CORENLP):
                _download(jars)
    except OSError as error:
        if all(map(_find, CORENLP)):
            logger.warning("Cannot write to %s, so CoreNLP is used where it lies.", jars)
            return
        raise OrganizerError(
            f"Cannot put CoreNLP into {jars}: {error.strerror}. Point MUMU_CACHE at a folder with 1 GB free."
        ) from error


def _in_named_folder(jar: Jar, folder: Path) -> Path:
    found = sorted(folder.rglob(jar.name))
    if not found:
        raise OrganizerError(f"{folder} holds no {jar.name}. Name a folder with both jars of CoreNLP 3.6.0.")
    if good := next(filter(jar.is_at, found), None):
        return good
    raise OrganizerError(
        f"{found[0]} is damaged or another build: its SHA-256 is not {jar.sha256}. "
        f"Get it from Maven as {jar.coordinates}."
    )


def _download(jars: Path) -> None:
    logger.info("Downloading CoreNLP 3.6.0 for SPICE (390 MB) into %s.", jars)
    failures = []
    routes: dict[str, Callable[[Path], None]] = {"Maven": _through_maven, "Stanford's site": _from_stanford}
    for name, fetch in routes.items():
        with tempfile.TemporaryDirectory(dir=jars, prefix=_DOWNLOAD_PREFIX) as scratch:
            try:
                fetch(Path(scratch))
                for jar in CORENLP:
                    _keep(jar, _in_named_folder(jar, Path(scratch)))
                return
            except (
                OrganizerError,
                OSError,
                subprocess.SubprocessError,
                zipfile.BadZipFile,
                KeyError,
            ) as error:
                failures.append(f"\n  {name}: {error}")
    raise OrganizerError(
        f"SPICE needs CoreNLP 3.6.0, which could not be downloaded.{''.join(failures)}\n"
        f"Put {' and '.join(jar.name for jar in CORENLP)} into a folder "
        "and run `mumu setup --corenlp FOLDER`."
    )


def _through_maven(scratch: Path) -> None:
    if not (maven := shutil.which("mvn")):
        raise OrganizerError("`mvn` is not installed (Debian and Ubuntu: apt install maven).")
    for jar in CORENLP:
        command = [
            maven,
            "-q",
            "-B",
            "dependency:copy",
            f"-Dartifact={jar.coordinates}",
            "-DoutputDirectory=.",
        ]
        done = subprocess.run(
            command,
            cwd=scratch,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_DOWNLOAD_TIMEOUT_S,
        )
        if done.returncode:
            raise OrganizerError(" ".join((done.stdout + done.stderr).split())[:300])


def _from_stanford(scratch: Path) -> None:
    """Download CoreNLP from Stanford. pycocoevalcap's own downloader would write into the install."""
    import httpx
    from pycocoevalcap.spice.get_stanford_models import CORENLP as RELEASE

    archive = scratch / "corenlp.zip"
    try:
        with httpx.stream(
            "GET", f"{_STANFORD_SITE}/{RELEASE}.zip", follow_redirects=True, timeout=30
        ) as response:
            response.raise_for_status()
            with archive.open("wb") as file:
                file.writelines(response.iter_bytes())
    except httpx.HTTPError as error:
        raise OrganizerError(str(error).partition("\n")[0]) from error
    with zipfile.ZipFile(archive) as contents:
        for jar in CORENLP:
            contents.extract(f"{RELEASE}/{jar.name}", scratch)


def _keep(jar: Jar, source: Path) -> None:
    if not jar.is_at(jar.cached):
        with atomic_file(jar.cached) as scratch:
            shutil.copyfile(source, scratch)


def _find(jar: Jar) -> Path | None:
    return next(filter(jar.is_at, (jar.cached, _stock_libraries() / jar.name, jar.in_maven_repository)), None)


def _stock_libraries() -> Path:
    return _pycocoevalcap_folder() / "spice" / "lib"


def _pycocoevalcap_folder() -> Path:
    spec = importlib.util.find_spec("pycocoevalcap")
    if spec is None or not spec.submodule_search_locations:
        raise OrganizerError("The caption metrics need pycocoevalcap. Run: pip install pycocoevalcap==1.2")
    return Path(next(iter(spec.submodule_search_locations)))


def _from_pycocoevalcap(jar: Jar) -> Path:
    path = _pycocoevalcap_folder() / jar.name
    if not jar.is_at(path):
        raise OrganizerError(
            f"{path} is missing or damaged. Run: pip install --force-reinstall --no-deps pycocoevalcap==1.2"
        )
    return path


@cache
def _sha256(path: Path, *stamp: int) -> str:
    """Read once in each process, so that damage to the disk shows too. `stamp` is only a cache key."""
    return file_digest(path)
