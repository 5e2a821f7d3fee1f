"""From a challenge folder to the bundle, and to the downloads that are too large for it."""

import logging
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mumu.bundle.archive import under
from mumu.bundle.downloads import CHECKSUMS, ID_LIST, Download, downloads_of, id_list
from mumu.bundle.kit import base_categories, kit_files
from mumu.bundle.leaks import Secrets, copies, refuse_leaks
from mumu.bundle.manifest import MANIFEST
from mumu.bundle.pages import number, page_files
from mumu.bundle.programs import ingestion_program, scoring_program
from mumu.bundle.record import write_competition_record
from mumu.bundle.references import prepare_references, reference_data
from mumu.bundle.settings import (
    PHASES,
    SCORED_PHASES,
    Settings,
    competition_template,
    for_challenge,
    load_settings,
    sample_keys,
)
from mumu.bundle.time_limit import deadline_s, fits_time_limit
from mumu.bundle.writer import BUNDLE, manifest_bytes, write_bundle
from mumu_data import Challenge, ensure_demo, load_challenge
from mumu_data.challenge import PRIVATE_TEST, PUBLIC_TEST, SPLIT_NAMES, TEST_SPLITS, TRAIN, VALIDATION
from mumu_scoring.common.archives import Files, files_in, write_zip, zip_names
from mumu_scoring.common.codabench_worker import LEADERBOARD_COLUMNS, storage_name, storage_name_problem
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.git import exclude_from_git
from mumu_scoring.common.outputs import FileKind, claim_output
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.rules import Rules, load_rules

logger = logging.getLogger(__name__)

DEFAULT_REFERENCES = Path("outputs/references")
_DATA_CARD = "DATA_CARD.md"
_REPRODUCTION = "reproduction"
_MAX_BUNDLED_TRAINING_BYTES = 200 * 10**6
SEALED_NOTES = {
    VALIDATION: "Scores follow once the organizers' machine has fetched the upload.",
    PUBLIC_TEST: "Scores follow once the organizers' machine has fetched the upload.",
    PRIVATE_TEST: "An upload is validated at once, and its scores appear when the phase has closed.",
}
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
    if problem := storage_name_problem(Path(out).name):
        raise MumuError(problem)
    with claim_output(out, BUNDLE, [challenge, references]) as output:
        opened, kept = _open(challenge), Path(references or DEFAULT_REFERENCES)
        rules, settings = rules or load_rules(), settings or load_settings()
        settings = for_challenge(
            settings,
            generated=opened.generated,
            seal_validation=not fits_time_limit(opened.split(VALIDATION), rules, settings.phases.validation),
        )
        if not opened.generated and (samples := sample_keys(settings)):
            raise MumuError(
                f"These still have sample values: {', '.join(samples)}. Set them in a --settings file."
            )
        write_bundle(output, *_contents(opened, rules, settings, kept, progress), progress)
        if challenge is not None:
            write_competition_record(opened.folder, settings, rules, kept)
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
    bundled = [VALIDATION, TRAIN] if with_training else [VALIDATION]
    refuse_leaks(secrets.in_public_splits(bundled), secrets.in_files(public))
    prepared = {}
    scored = prepare_references(downloads, rules, references, progress)
    for phase, (name, reference) in zip(competition["phases"], scored.items(), strict=False):
        prepared[name] = files_in(reference.folder)
        # All phases share the leaderboard's columns.
        phase["description"] += f" A covers {reference.scored_tag_count} of the {len(rules.tag_labels)} tags."
    public[MANIFEST] = manifest_bytes(competition)
    hidden = [part for name in TEST_SPLITS for part in prepared[name].values()]
    refuse_leaks(copies(public, of=hidden, harmless=prepared[VALIDATION].values()))
    if opened.generated:
        logger.info("The images are generated drawings, so this bundle is for trials only.")
    elif unsealed := [name for name in TEST_SPLITS if name not in settings.phases.sealed()]:
        logger.warning(
            "With `sealed: false`, anyone can download the labels of %s from Codabench, without a login.",
            " and ".join(unsealed),
        )
    if VALIDATION in settings.phases.sealed():
        logger.info("Codabench only validates in the validation phase too. `mumu codabench score` scores it.")
    return competition, public | reference_data(prepared, downloads, rules, settings.phases)


def write_downloads(
    out: Path | str,
    *,
    challenge: Path | str | None = None,
    settings: Settings | None = None,
    only: Collection[str] = (),
    progress: Progress = no_progress,
) -> list[Path]:
    """Write a ZIP for each split, and one for the reproduction phase if it is on, to host elsewhere."""
    opened = _open(challenge)
    settings = for_challenge(settings or load_settings(), generated=opened.generated)
    names = (TRAIN, *settings.phases.enabled())
    for name in set(only).difference(names):
        raise MumuError(f'There is no download "{name}". The splits and phases are: {", ".join(names)}.')
    paths = {name: Path(out) / f"{storage_name(name)}.zip" for name in only or names}
    with ExitStack() as claims:
        outputs = {name: claims.enter_context(claim_output(path, _DOWNLOAD)) for name, path in paths.items()}
        downloads = downloads_of(opened, progress)
        archives = {
            name: downloads[VALIDATION].sample_files(settings.phases.reproduction.images)
            if name == _REPRODUCTION
            else downloads[name].files()
            for name in paths
        }
        everything = {name: content for files in archives.values() for name, content in files.items()}
        secrets = Secrets(downloads, load_rules(), settings.public_names)
        refuse_leaks(secrets.in_public_splits([VALIDATION, *archives]), secrets.in_files(everything))
        for name, output in outputs.items():
            if name in TEST_SPLITS:
                exclude_from_git(output.path)
            with output.replacing() as scratch:
                write_zip(scratch, archives[name], progress)
    return list(paths.values())


def _open(challenge: Path | str | None) -> Challenge:
    return ensure_demo() if challenge is None else load_challenge(challenge)


def _bundles_training(train: Download, settings: Settings) -> bool:
    if settings.training_data_url:
        return False
    if not settings.phases.validation.images_uuid and train.is_smaller_than(_MAX_BUNDLED_TRAINING_BYTES):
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
        task["scoring_program"] = _scoring_folders(settings)[chosen.execution_time_limit]
        if chosen.images_uuid and name == _REPRODUCTION:
            task["input_data"] = str(chosen.images_uuid)
        elif chosen.images_uuid:
            phase["public_data"] = str(chosen.images_uuid)
        if name in settings.phases.sealed():
            phase["description"] += f" {SEALED_NOTES[name]}"
    board = competition["leaderboards"][0]
    if settings.phases.sealed():
        # Under Force_Best, Codabench chooses before the scores are posted, and lets no organizer correct it.
        board["submission_rule"] = "Add_And_Delete"
    if _REPRODUCTION not in enabled:
        board["columns"] = [column for column in board["columns"] if column["key"] in LEADERBOARD_COLUMNS]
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
        for name, phase in zip(SCORED_PHASES, competition["phases"], strict=False)
    }
    places[TRAIN] = places[VALIDATION] if with_training else "from the organizers"
    if not _offers_private_images(settings):
        places[PRIVATE_TEST] = "from the organizers, when the phase opens"
    splits = [
        {
            "name": split.folder_name,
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
        "sealed": [
            phase["name"]
            for name, phase in zip(PHASES, competition["phases"], strict=False)
            if name in settings.phases.sealed()
        ],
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
            sample = downloads[VALIDATION].sample_files(settings.phases.reproduction.images)
            files |= under(f"input_data/{name}", sample)
            continue
        split = downloads[name]
        is_withheld = name == PRIVATE_TEST and not _offers_private_images(settings)
        # Checksums would tell which photos of a public source the test has.
        ids: Files = {f"{split.folder_name}/{ID_LIST}": id_list(split.pictures)}
        download = ids if is_withheld else split.files(with_images=not phase.images_url)
        if phase.images_url or is_withheld:
            source = phase.images_url or "the organizers, when the phase opens."
            download[f"{split.folder_name}/README.txt"] = f"Get the images from {source}\n".encode()
        if name == VALIDATION and with_training:
            download |= downloads[TRAIN].files()
        files |= under(f"public_data/{split.folder_name}", download)
    return files


def _scoring_folders(settings: Settings) -> dict[int, str]:
    """A scoring program for each time limit, since the deadline is a part of its command."""
    folders: dict[int, str] = {}
    for name, phase in settings.phases.enabled().items():
        prefix = f"{storage_name(name)}_" if folders else ""
        folders.setdefault(phase.execution_time_limit, f"{prefix}scoring_program/")
    return folders


def _program_files(settings: Settings, rules: Rules) -> Files:
    phases = settings.phases
    files: Files = {}
    for limit_s, folder in _scoring_folders(settings).items():
        files |= under(folder, scoring_program(deadline_s(limit_s)))
    if phases.reproduction.enabled:
        program = ingestion_program(
            deadline_s(phases.reproduction.execution_time_limit), rules.limits.peak_memory_gb
        )
        files |= under("ingestion_program", program)
    return files
