import json
import struct

from tests.scoring.samples import record

PARKS = [f"{number:02}" for number in range(60)]
IMAGES = [*PARKS, "99"]
HOSTILE = '=HYPERLINK("x") <img src=x> [red]'
TEAMS = f"""Registrations 2026;;;

Team Name;Codabench Username;Affiliation;Student team
Ärzte;ann, anna;Uni Köln;no
Bees;bob;MIT;yes
{HOSTILE};eve;Lab;
"""


def park_records(labels=lambda image_id: {}):
    """A tag is scored only if some image is without it."""
    parks = [record(image_id, tags={"scene": ["park"]}, **labels(image_id)) for image_id in PARKS]
    return [*parks, record("99", tags={"scene": []})]


def safetensors(seed, size=1000):
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    return struct.pack("<Q", len(header)) + header + seed.encode().ljust(size)


def teams(ranking):
    return [row.team for row in ranking.ranking]


def open_ids(ranking, submission):
    row = next(upload for upload in ranking.uploads if upload.submission == submission)
    return [question.id for question in row.questions if question.is_open]


def codes(ranking, submission):
    return [one.rpartition("-")[0] for one in open_ids(ranking, submission)]


def holders(ranking):
    """Each prize's and award's team, with a question mark if it is provisional."""
    return {one.name: f"{one.team}{'?' * one.provisional}" for one in ranking.honours}


def decide(path, ranking, submission, decision, reason="The jury looked.", date="2026-08-01", **more):
    """Add a decision to the jury's file. By default it answers all that is open about the upload."""
    row = next(upload for upload in ranking.uploads if upload.submission == submission)
    entry = {"team": row.team, "upload": row.sha256[:12], "questions": open_ids(ranking, submission), **more}
    with path.open("a") as file:
        file.write(f"- {json.dumps({**entry, 'decision': decision, 'reason': reason, 'date': date})}\n")
