import io
import json
import subprocess
import sys
import zipfile
from datetime import timedelta
from itertools import pairwise

import yaml

from mumu.bundle import load_settings
from mumu.bundle.archive import read_content
from mumu.bundle.building import SEALED_NOTES
from mumu.bundle.leaks import words_of
from mumu.bundle.pages import TABLE_STYLE
from mumu.bundle.settings import SCORED_PHASES, platform_date
from mumu.ranking.criteria import award_rule, order_rule
from mumu_scoring.common.archives import files_in, write_zip
from mumu_scoring.common.project_files import project_file
from mumu_scoring.rules import load_rules, rules_with
from mumu_scoring.split import load_split
from tests.scoring.samples import PACKAGE_FILES, document, prediction

# With these weights, a final score needs neither CoreNLP nor an image-text model.
QUICK = {"captioning": {"weights": {"cider": 1, "spice": 0, "clipscore": 0}}}
QUICK_RULES = rules_with(QUICK)


def read_zip(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def changed_zip(original, out, files=None, manifest=None):
    """A copy with `files` replaced (or removed, if None). `manifest` edits competition.yaml."""
    content = read_zip(original) | (files or {})
    if manifest:
        competition = yaml.safe_load(content["competition.yaml"])
        manifest(competition)
        content["competition.yaml"] = yaml.safe_dump(competition).encode()
    write_zip(out, {name: data for name, data in content.items() if data is not None})
    return out


def settings_from(folder, **values):
    path = folder / "settings.json"
    path.write_text(json.dumps(values))
    return load_settings(path)


def real_settings(folder, dates, **phases):
    """`dates` are the first phase's start, and each phase's end."""
    for name, (start, end) in zip(SCORED_PHASES, pairwise(dates), strict=True):
        span = {"start": platform_date(start + timedelta(seconds=1)), "end": platform_date(end)}
        phases[name] = span | phases.get(name, {})
    return settings_from(folder, contact_email="a@uni.test", docker_image="uni/worker:1", phases=phases)


def upload_for(split, out, correct):
    """A ZIP that has the right tags for the first `correct` images of a split."""
    answers = [
        prediction(record.image_id, **(record.tags or {} if number < correct else {}))
        for number, record in enumerate(load_split(split).records())
    ]
    write_zip(
        out,
        PACKAGE_FILES | {"predictions.json": json.dumps(document(answers)).encode(), "n": b"%d" % correct},
    )
    return out


def run(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1500, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def uv(*arguments, **options):
    return run(sys.executable, "-m", "uv", *arguments, **options)


def shipped_words():
    """The words of the text that every bundle has, whatever the challenge."""
    files = files_in(project_file("pages")) | files_in(project_file("starting_kit"))
    texts = [
        read_content(path) for name, path in files.items() if not name.endswith((".png", ".safetensors"))
    ]
    text = b" ".join([*texts, project_file("competition.yaml").read_bytes()]).decode()
    prizes = load_rules().prizes
    criteria = " ".join([order_rule(prizes), *(award_rule(name, prizes) for name in (*prizes.awards, ""))])
    return {
        word
        for word in words_of(" ".join([text, criteria, TABLE_STYLE, *SEALED_NOTES.values()]))
        if word.isalpha()
    }


def zip_bytes(files):
    buffer = io.BytesIO()
    write_zip(buffer, files)
    return buffer.getvalue()
