"""What an organizer chooses for a bundle. The defaults are the values in competition.yaml."""

import datetime
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any
from uuid import UUID

import msgspec
from msgspec.structs import replace

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.project_files import project_file
from mumu_scoring.common.textfiles import convert, read_yaml
from mumu_scoring.rules import Count, overlay

PHASES = ("validation", "public_test", "private_test", "reproduction")
"""In the order of the phases and the tasks of competition.yaml."""
SCORED_PHASES = PHASES[:-1]

_SAMPLE_YEARS = (2000, 2099)
_SAMPLE_NAME = re.compile(r"(^|[@./])example(\.(org|com|net)\b|/)")
_PHASE_KEYS = ("start", "end", "max_submissions_per_day", "max_submissions", "execution_time_limit")
EMAIL = re.compile(r"[\w.+'-]+@[\w-]+(\.[\w-]+)+")
DOCKER_IMAGE = re.compile(r"[a-z0-9][\w.:/@-]{0,127}", re.ASCII)
_URL = re.compile(r"https?://[^\s<>]+")


class _Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class PhaseSettings(_Section, frozen=True):
    start: datetime.datetime
    end: datetime.datetime
    max_submissions_per_day: Count
    max_submissions: Count
    execution_time_limit: Count
    images_url: str | None = None
    """Where the organizer hosts the phase's download. The bundle then holds no images for it."""
    images_uuid: UUID | None = None
    """The key of the phase's download, if it is on Codabench already."""

    def __post_init__(self) -> None:
        if self.end <= self.start:
            raise ValueError("the phase must end after it starts")
        if self.images_url and self.images_uuid:
            raise ValueError("give images_url or images_uuid, not both")
        _check_url("images_url", self.images_url)

    def platform_keys(self) -> dict[str, Any]:
        """The phase's dates and caps, as competition.yaml spells them."""
        keys = {key: getattr(self, key) for key in _PHASE_KEYS}
        return keys | {"start": platform_date(self.start), "end": platform_date(self.end)}


class ScoredPhase(PhaseSettings, frozen=True):
    sealed: bool | None = None
    """Codabench gets no reference and only validates, and `mumu codabench score` does the scoring.

    None leaves it to `for_challenge`.
    """


class ReproductionSettings(PhaseSettings, frozen=True):
    enabled: bool | None = None
    images: Count = 50
    """How many validation images the phase reruns."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.images_url:
            raise ValueError("the worker cannot read images from a URL, so use images_uuid")


class Phases(_Section, frozen=True):
    validation: ScoredPhase
    public_test: ScoredPhase
    private_test: ScoredPhase
    reproduction: ReproductionSettings

    def __post_init__(self) -> None:
        for (first, earlier), (second, later) in pairwise(self.enabled().items()):
            if later.start <= earlier.end:
                raise ValueError(
                    f"{second} starts at {platform_date(later.start)} UTC, but must start after {first} "
                    f"has ended, at {platform_date(earlier.end)} UTC"
                )

    def enabled(self) -> dict[str, PhaseSettings]:
        names = PHASES if self.reproduction.enabled else SCORED_PHASES
        return {name: getattr(self, name) for name in names}

    def sealed(self) -> list[str]:
        return [name for name in SCORED_PHASES if getattr(self, name).sealed]


class Settings(_Section, frozen=True):
    title: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    contact_email: str
    docker_image: str
    phases: Phases
    queue: UUID | None = None
    """The vhost of the organizer's own queue."""
    training_data_url: str | None = None
    pages: str | None = None
    """A folder whose files replace those of the same name in pages/."""
    public_names: tuple[str, ...] = ()
    """Novel names that the leak check lets through."""

    def __post_init__(self) -> None:
        if not EMAIL.fullmatch(self.contact_email):
            raise ValueError(f"contact_email {self.contact_email!r} is no e-mail address")
        if not DOCKER_IMAGE.fullmatch(self.docker_image):
            raise ValueError(f"docker_image {self.docker_image!r} is no image name, such as you/worker:1.0")
        _check_url("training_data_url", self.training_data_url)

    def platform_keys(self) -> dict[str, str]:
        """The top-level keys of competition.yaml that these settings decide."""
        keys = {"title": self.title, "contact_email": self.contact_email, "docker_image": self.docker_image}
        return keys | ({"queue": str(self.queue)} if self.queue else {})


def for_challenge(settings: Settings, *, generated: bool, seal_validation: bool = False) -> Settings:
    """Decide what the settings leave open. Only generated data has nothing to keep secret."""
    defaults = {"validation": seal_validation, "public_test": not generated, "private_test": not generated}
    phases = settings.phases
    decided: dict[str, PhaseSettings] = {
        name: replace(getattr(phases, name), sealed=default)
        for name, default in defaults.items()
        if getattr(phases, name).sealed is None
    }
    if phases.reproduction.enabled is None:
        decided["reproduction"] = replace(phases.reproduction, enabled=generated)
    try:
        phases = replace(phases, **decided)
    except ValueError as error:
        raise MumuError(f"The settings are wrong: {error}.") from error
    if phases.private_test.sealed and phases.private_test.images_uuid:
        raise MumuError(
            "Codabench serves a data set to anyone from the first day, so the private test takes no "
            "images_uuid. Use images_url, and put the file there when the phase opens."
        )
    return replace(settings, phases=phases)


def sample_keys(settings: Settings) -> list[str]:
    """The keys that still have the sample values of competition.yaml."""
    values: dict[str, str | datetime.datetime] = {
        "contact_email": settings.contact_email,
        "docker_image": settings.docker_image,
    }
    for name, phase in settings.phases.enabled().items():
        values |= {f"phases.{name}.start": phase.start, f"phases.{name}.end": phase.end}
    return [key for key, value in values.items() if is_sample(value)]


def _check_url(key: str, url: str | None) -> None:
    if url is not None and not _URL.fullmatch(url):
        raise ValueError(f"{key} {url!r} is no http(s) address")


def platform_date(moment: datetime.datetime) -> str:
    return moment.astimezone(datetime.UTC).strftime("%Y-%m-%d %H:%M:%S")


def is_sample(value: str | datetime.datetime) -> bool:
    """Whether a contact, an image name or a date is one of the samples of competition.yaml."""
    return bool(_SAMPLE_NAME.search(value)) if isinstance(value, str) else value.year in _SAMPLE_YEARS


def competition_template() -> dict[str, Any]:
    return read_yaml(project_file("competition.yaml"))


def load_settings(path: Path | str | None = None) -> Settings:
    """The values of competition.yaml, with those of an organizer's YAML or JSON file laid over them."""
    template = competition_template()
    values = {key: template[key] for key in ("title", "contact_email", "docker_image")}
    values["phases"] = {
        name: {key: phase[key] for key in _PHASE_KEYS}
        for name, phase in zip(PHASES, template["phases"], strict=True)
    }
    if path is not None:
        changes = read_yaml(Path(path))
        if not isinstance(changes, dict | None):
            raise MumuError(f"{path} must hold keys and values, such as `contact_email: you@example.org`.")
        with suppress(AttributeError, KeyError, TypeError):  # Settings for this phase ask for it.
            changes["phases"]["reproduction"].setdefault("enabled", True)  # type: ignore[index]
        values = overlay(values, changes or {})
        if isinstance(values.get("pages"), str):
            values["pages"] = str(Path(path).parent / Path(values["pages"]).expanduser())
    source = path or "competition.yaml"
    _parse_dates(values["phases"], source)
    return convert(values, Settings, source)


def _parse_dates(phases: object, source: object) -> None:
    for name, phase in phases.items() if isinstance(phases, dict) else ():
        for key in ("start", "end"):
            if isinstance(phase, dict) and key in phase:
                try:
                    phase[key] = _in_utc(str(phase[key]), end_of_day=key == "end")
                except (ValueError, OverflowError) as error:
                    raise MumuError(
                        f'{source}: phases.{name}.{key} is "{phase[key]}". Write a date as 2027-03-01, '
                        'or as "2027-03-01 18:00+08:00". Without an offset it is UTC.'
                    ) from error


def _in_utc(text: str, *, end_of_day: bool) -> datetime.datetime:
    text = re.sub(r"\s*UTC$", "", text.strip())
    moment = datetime.datetime.fromisoformat(text)
    if end_of_day and len(text) <= len("2027-03-01"):
        moment = moment.replace(hour=23, minute=59, second=59)
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC, microsecond=0).astimezone(datetime.UTC)
