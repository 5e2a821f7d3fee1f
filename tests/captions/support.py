import json

from mumu_scoring.captions import CaptionedImage, prepare_captions, score_captions
from mumu_scoring.rules import load_rules

RULES = load_rules().captioning
CIDER_ONLY = ("spice", "clipscore")


def prepare(folder, references, skip=CIDER_ONLY, **options):
    images = [CaptionedImage(str(row), folder / "none.jpg", group) for row, group in enumerate(references)]
    prepare_captions(images, folder, RULES, skip=skip, **options)
    return folder


def score(folder, captions, skip=CIDER_ONLY, **options):
    candidates = captions if isinstance(captions, dict) else dict(enumerate(captions))
    return score_captions(candidates, folder, RULES, skip=skip, **options)


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


class KilledError(Exception):
    pass


def kill_at(units):
    """A progress callback that ends the work when so many units are done."""

    def progress(stage, done, total):
        if done >= units:
            raise KilledError

    return progress
