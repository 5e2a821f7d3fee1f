"""From a COCO-format folder to a small challenge that a config is measured on."""

import logging
from dataclasses import dataclass
from pathlib import Path

import msgspec

from mumu_baseline.runs import digest_of
from mumu_data import Challenge, load_challenge
from mumu_data.challenge import CHALLENGE_FILE
from mumu_data.importers.coco import read_coco
from mumu_data.importers.image_folder import ImageFolder
from mumu_data.importers.writer import write_import
from mumu_data.splitting.cut import cut_challenge
from mumu_data.splitting.recipe import NovelRecipe, Recipe, Sizes
from mumu_scoring.common.atomic import write_json, write_text
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.fingerprints import fingerprint
from mumu_scoring.common.progress import Progress
from mumu_scoring.rules import Rules
from mumu_scoring.split import INFO_FILE, load_split

logger = logging.getLogger(__name__)

_TEST_SHARE, _VALIDATION_SHARE = 0.2, 0.08
_MAX_HELD_OUT = 5000
_MIN_PHOTOS = 10
_NOVEL_SHARE = 0.2
_DEGRADED_SHARE = 1.0
# Nothing is secret here, and a known key gives everyone the same test photos.
_PUBLIC_KEY = "the public key of the baseline's experiment\n"


@dataclass(frozen=True)
class CocoFolder:
    images: Path
    instances: Path | None
    captions: Path | None


def make_challenge(coco: CocoFolder, folder: Path, rules: Rules, progress: Progress) -> Challenge:
    """Import and split into `folder`, unless that has been done.

    A fifth of the photos are the public test, and its novel categories are a fifth of all.
    """
    inputs = digest_of([fingerprint(path) for path in (coco.images, coco.instances, coco.captions) if path])
    imported, challenge, stamp = folder / "imported", folder / "challenge", folder / "challenge.inputs"
    if (challenge / CHALLENGE_FILE).is_file() and stamp.is_file():
        if stamp.read_text() != inputs:
            raise MumuError(f"{folder} holds a study of other data, or by an older MUMU. Name another --out.")
        return load_challenge(challenge)
    write_import(
        lambda report: read_coco(report, instances=coco.instances, captions=coco.captions, progress=progress),
        ImageFolder(coco.images),
        imported,
        rules,
        overwrite=True,
        progress=progress,
    )
    photos = sum(1 for _ in load_split(imported).records())
    if photos < _MIN_PHOTOS:
        raise MumuError(f"The study needs at least {_MIN_PHOTOS} photos, and there are {photos}.")
    test, validation = (
        min(_MAX_HELD_OUT, round(photos * share)) for share in (_TEST_SHARE, _VALIDATION_SHARE)
    )
    recipe = Recipe(
        sources=(str(imported),),
        sizes=Sizes(validation=validation, public_test=test, private_test=0),
        # The share is divided between the two scored splits, and validation's half is left unused.
        novel=NovelRecipe(share=2 * _NOVEL_SHARE, validation=()),
        degraded=_DEGRADED_SHARE,
    )
    write_text(folder / "challenge.key", _PUBLIC_KEY)
    cut_challenge(recipe, challenge, folder / "challenge.key", rules, overwrite=True, progress=progress)
    # The labels are the user's own, so the reports may show them.
    split = load_challenge(challenge).split("public_test")
    write_json(
        split.folder / INFO_FILE, msgspec.to_builtins(msgspec.structs.replace(split.info, secret=False))
    )
    write_text(stamp, inputs)
    logger.info("Held out %d of %d photos for the test, and %d for validation.", test, photos, validation)
    return load_challenge(challenge)
