"""From a challenge folder to the bundle, and to the downloads that are too large for it."""

import itertools
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mumu.bundle.archive import under
from mumu.bundle.downloads import CHECKSUMS, ID_LIST, Download, downloads_of, id_list
from mumu.bundle.kit import base_categories, kit_files
from mumu.bundle.leaks import Secrets, copies, refuse_leaks
from mumu.bundle.manifest import MANIFEST
from mumu.bundle.pages import number, page_files
from mumu.bundle.programs import ingestion_program, receipt_program, scoring_program
from mumu.bundle.record import write_competition_record
from mumu.bundle.references import SCORED_SPLITS, prepare_references, reference_data
from mumu.bundle.settings import Settings, competition_template, load_settings
from mumu.bundle.writer import BUNDLE, manifest_bytes, write_bundle
from mumu_data import Challenge, ensure_demo, load_challenge
from mumu_data.challenge import PRIVATE_TEST, SPLIT_NAMES, TEST_SPLITS, TRAIN, VALIDATION
from mumu_scoring.common.archives import Files, write_zip, zip_names
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.git import exclude_from_git
from mumu_scoring.common.outputs import FileKind, claim_output
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.rules import Rules, load_rules
from mumu_scoring.split import ANNOTATIONS_FILE

logger = logging.getLogger(__name__)

DEFAULT_REFERENCES = Path("outputs/references")
_DATA_CARD = "DATA_CARD.md"
_REPRODUCTION = "reproduction"
_LARGEST_BUNDLED_TRAINING_BYTES = 200 * 10**6
_SEALED_DESCRIPTION = (
    "Decides the prizes. An upload is only validated, and shows 0. The organizers score it at the end."
)
_DOWNLOAD = FileKind(
    "download",
    lambda path: any(
        {f"{top}{ID_LIST}", f"{top}{CHECKSUMS}"} <= zip_names(path) for top in ("", f"{path.stem}/")
    ),
)


def build_bundle(
    out: Path | str,
    *,
    challenge: Path | str | None = None,
    rules: Rules | None = None,
    settings: Settings | None = None,
    references: Path | str | None = None,
    progress: Progress = no_progress,
) -> Path:
    """Write the ZIP to upload. The phases' references are kept in `references`, and reused if up to date."""
    with claim_output(out, BUNDLE, [challenge, references]) as output:
        kept = Path(references or DEFAULT_REFERENCES)
        rules, settings = rules or load_rules(), settings or load_settings()
        write_bundle(output, *_contents(_open(challenge), rules, settings, kept, progress), progress)
        if challenge is not None:
            write_competition_record(Path(challenge), settings, rules, kept)
    return Path(out)


def _contents(
    opened: Challenge, rules: Rules, settings: Settings, references: Path, progress: Progress
) -> tuple[dict[str, Any], Files]:
    downloads = downloads_of(opened, progress)
    with_training = _bundles_training(downloads[TRAIN], settings)
    competition = _competition(rules, settings)
    facts = _page_facts(competition, downloads, settings, with_training) | {"generated": opened.generated}
    public = {
        MANIFEST: manifest_bytes(competition),
        **page_files(rules, settings, facts),
        **kit_files(rules, downloads),
        **_data_files(downloads, settings, with_training),
        **_program_files(settings, rules),
    }
    if (opened.folder / _DATA_CARD).is_file():
        public[f"starting_kit/{_DATA_CARD}"] = opened.folder / _DATA_CARD
    # Preparing can take hours, so leaks are looked for before it, and copies of its files after it.
    secrets = Secrets(downloads, rules, settings.public_names)
    refuse_leaks(_leaks(secrets, public, [VALIDATION, TRAIN] if with_training else [VALIDATION]))
    prepared = prepare_references(downloads, rules, references, progress)
    hidden = [part for name in TEST_SPLITS for part in prepared[name].values()]
    refuse_leaks(copies(public, of=hidden, harmless=prepared[VALIDATION].values()))
    secret = reference_data(prepared, downloads[PRIVATE_TEST], rules, settings.phases)
    if opened.generated:
        logger.info("The images are generated drawings, so this bundle is for trials only.")
    elif _offers_private_images(settings):
        logger.warning(
            "Codabench offers the private test's images from the first day, so teams can label them. "
            "Set phases.private_test.images_url, and put the file there when the phase opens."
        )
    return competition, public | secret


def write_downloads(
    out: Path | str,
    *,
    challenge: Path | str | None = None,
    settings: Settings | None = None,
    only: Collection[str] = (),
    progress: Progress = no_progress,
) -> list[Path]:
    """Write a ZIP for each split, and one for the reproduction phase, to host outside the bundle."""
    settings = settings or load_settings()
    names = (*SPLIT_NAMES, _REPRODUCTION)
    for name in set(only).difference(names):
        raise MumuError(f'There is no download "{name}". The names are: {", ".join(names)}.')
    paths = {name: Path(out) / f"{name}.zip" for name in only or names}
    with ExitStack() as claims:
        outputs = {name: claims.enter_context(claim_output(path, _DOWNLOAD)) for name, path in paths.items()}
        downloads = downloads_of(_open(challenge), progress)
        archives = {
            name: downloads[PRIVATE_TEST].sample_files(settings.phases.reproduction.images)
            if name == _REPRODUCTION
            else downloads[name].files()
            for name in paths
        }
        everything = {name: content for files in archives.values() for name, content in files.items()}
        secrets = Secrets(downloads, load_rules(), settings.public_names)
        refuse_leaks(_leaks(secrets, everything, [VALIDATION, *archives]))
        for name, output in outputs.items():
            if name not in (TRAIN, VALIDATION):
                exclude_from_git(output.path)
            with output.replacing() as scratch:
                write_zip(scratch, archives[name], progress)
    return list(paths.values())


def _open(challenge: Path | str | None) -> Challenge:
    return ensure_demo() if challenge is None else load_challenge(challenge)


def _leaks(secrets: Secrets, public: Files, with_images: Collection[str]) -> Iterator[str]:
    # A public split's images and captions may show or name anything. Its categories are checked by name.
    own = tuple(f"{name}/{part}" for name in (TRAIN, VALIDATION) for part in ("images/", ANNOTATIONS_FILE))
    scanned = {
        name: content
        for name, content in public.items()
        if not name.removeprefix(f"public_data/{VALIDATION}/").startswith(
            (*own, "starting_kit/sample_images/")
        )
    }
    return itertools.chain(
        secrets.in_public_splits(with_images), *itertools.starmap(secrets.in_file, scanned.items())
    )


def _bundles_training(train: Download, settings: Settings) -> bool:
    if settings.training_data_url:
        return False
    if not settings.phases.validation.images_uuid and train.is_smaller_than(_LARGEST_BUNDLED_TRAINING_BYTES):
        return True
    logger.warning(
        "The training split is not in the bundle. Host the train.zip of `mumu bundle downloads`, and set "
        "training_data_url."
    )
    return False


def _offers_private_images(settings: Settings) -> bool:
    return not (settings.phases.private_test.sealed or settings.phases.private_test.images_url)


def _competition(rules: Rules, settings: Settings) -> dict[str, Any]:
    competition = {**competition_template(), **settings.platform_keys()}
    enabled = settings.phases.enabled()
    tasks = competition["tasks"] = competition["tasks"][: len(enabled)]
    phases = competition["phases"] = competition["phases"][: len(enabled)]
    for (name, chosen), task, phase in zip(enabled.items(), tasks, phases, strict=True):
        phase.update(chosen.platform_keys())
        task["scoring_program"] = _scoring_folders(settings).get(chosen.execution_time_limit)
        if chosen.images_uuid and name == _REPRODUCTION:
            task["input_data"] = str(chosen.images_uuid)
        elif chosen.images_uuid:
            phase["public_data"] = str(chosen.images_uuid)
        if name == PRIVATE_TEST and settings.phases.private_test.sealed:
            task.update(scoring_program="receipt_program/", description=_SEALED_DESCRIPTION)
            # These logs can tell nothing of the labels, and teams need them to mend a rejected upload.
            phase.update(hide_output=False, description=_SEALED_DESCRIPTION)
    if rules.prizes.amounts:
        competition["reward"] = f"{number(sum(rules.prizes.amounts))} {rules.prizes.currency} in prizes"
    return competition


def _page_facts(
    competition: Mapping[str, Any], downloads: Mapping[str, Download], settings: Settings, with_training: bool
) -> dict[str, Any]:
    urls = {name: phase.images_url for name, phase in settings.phases.enabled().items()}
    urls[TRAIN] = settings.training_data_url
    places = {
        name: f"*Files*, in the phase {phase['name']}"
        for name, phase in zip(SCORED_SPLITS, competition["phases"], strict=False)
    }
    places[TRAIN] = places[VALIDATION] if with_training else "from the organizers"
    if not _offers_private_images(settings):
        places[PRIVATE_TEST] = "from the organizers, when the phase opens"
    splits = [
        {
            "name": name,
            "images": split.image_count,
            "secret": split.secret,
            "url": urls[name],
            "place": places[name],
        }
        for name, split in downloads.items()
        if name in SPLIT_NAMES
    ]
    public = [download.split.info.licences for download in downloads.values() if not download.secret]
    return {
        "phases": competition["phases"],
        "splits": splits,
        "base_categories": base_categories(downloads),
        "licences": dict(sorted(pair for licences in public for pair in licences.items())),
    }


def _data_files(downloads: Mapping[str, Download], settings: Settings, with_training: bool) -> Files:
    files: Files = {}
    for name, phase in settings.phases.enabled().items():
        if phase.images_uuid:
            continue
        if name == _REPRODUCTION:
            sample = downloads[PRIVATE_TEST].sample_files(settings.phases.reproduction.images)
            files |= under(f"input_data/{name}", sample)
            continue
        is_withheld = name == PRIVATE_TEST and not _offers_private_images(settings)
        # Checksums would tell which photos of a public source the test has.
        ids: Files = {f"{name}/{ID_LIST}": id_list(downloads[name].pictures)}
        download = ids if is_withheld else downloads[name].files(with_images=not phase.images_url)
        if phase.images_url or is_withheld:
            source = phase.images_url or "the organizers, when the phase opens."
            download[f"{name}/README.txt"] = f"Get the images from {source}\n".encode()
        if name == VALIDATION and with_training:
            download |= downloads[TRAIN].files()
        files |= under(f"public_data/{name}", download)
    return files


def _scoring_folders(settings: Settings) -> dict[int, str]:
    """A scoring program for each time limit, since the deadline is a part of its command."""
    folders: dict[int, str] = {}
    for name, phase in settings.phases.enabled().items():
        if name != PRIVATE_TEST or not settings.phases.private_test.sealed:
            folders.setdefault(phase.execution_time_limit, f"{name}_" * bool(folders) + "scoring_program/")
    return folders


def _program_files(settings: Settings, rules: Rules) -> Files:
    def deadline(limit_s: int) -> int:
        # The worker can miss its own alarm, so each program stops itself a little earlier.
        return max(1, limit_s * 9 // 10)

    phases = settings.phases
    files: Files = {}
    for limit_s, folder in _scoring_folders(settings).items():
        files |= under(folder, scoring_program(deadline(limit_s)))
    if phases.reproduction.enabled:
        program = ingestion_program(
            deadline(phases.reproduction.execution_time_limit), rules.limits.peak_memory_gb
        )
        files |= under("ingestion_program", program)
    if phases.private_test.sealed:
        files |= under("receipt_program", receipt_program())
    return files
