"""SPICE (Anderson et al. 2016): the original's rules, scene graphs and matching, through our driver."""

import gzip
import logging
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

from mumu_scoring.captions.compiler import compiled_driver
from mumu_scoring.captions.jars import ensure_corenlp, spice_jars
from mumu_scoring.captions.java import ask_java, class_path, java_command
from mumu_scoring.captions.watch import Watch
from mumu_scoring.common.journal import append_to_journal, read_journal
from mumu_scoring.submission.spice_budget import within_budget

logger = logging.getLogger(__name__)

ENGINE = "SPICE 1.0 with CoreNLP 3.6.0"

# Parsing time grows with the cube of the length.
MAX_TOKENS = 200

Tuples = list[list[str]]

_HEAP = "-XX:MaxRAMPercentage=60"

# SPICE's pronoun rules load a table of the genders of names, and never read it. That takes half of the
# start-up time, so an empty one (a serialized Collections.emptyMap) stands before it on the class path.
_STAND_INS = "stand-ins"
_EMPTY_MAP = b"\xac\xed\x00\x05sr\x00\x1ejava.util.Collections$EmptyMapY6\x14\x85Z\xdc\xe7\xd0\x02\x00\x00xp"
# In a brief run, optimizing CoreNLP's code costs the JVM more time than it saves. Only the chart repays it.
_BRIEF_RUN_TEXTS = 2000
_DIRECTIVES_FILE = "brief-run.json"
_DIRECTIVES = [
    {"match": ["edu/anu/spice/Chart.*", "java/util/Arrays.fill"], "c2": {"Exclude": False}},
    {"match": "*.*", "c2": {"Exclude": True}},
]
_RESOURCES = {
    f"{_STAND_INS}/edu/stanford/nlp/models/dcoref/gender.map.ser.gz": gzip.compress(_EMPTY_MAP, mtime=0),
    _DIRECTIVES_FILE: msgspec.json.encode(_DIRECTIVES),
}


class _Answer(msgspec.Struct):
    tuples: Tuples | None  # None where the original parser fails or never ends.
    scores: list[float]


def install(watch: Watch) -> None:
    ensure_corenlp()
    driver_command(watch)


def driver_command(watch: Watch, *, stock: bool = False, texts: int = 0) -> list[str]:
    jars = spice_jars()
    classes = compiled_driver("spice/*.java", jars, watch, _RESOURCES)
    if stock:
        return java_command(_HEAP, "-cp", class_path([classes, *jars]), "edu.anu.spice.StockSpice")
    options = [_HEAP, "-XX:+UseSerialGC", "-Xms400m", "-Xmn96m"]
    if texts < _BRIEF_RUN_TEXTS:
        options += [
            "-XX:+UnlockDiagnosticVMOptions",
            f"-XX:CompilerDirectivesFile={classes / _DIRECTIVES_FILE}",
        ]
    path = class_path([classes, classes / _STAND_INS, *jars])
    return java_command(*options, "-cp", path, "edu.anu.spice.Spice")


def first_tokens(text: str) -> str:
    return " ".join(text.split(" ")[:MAX_TOKENS])


def within_limit(tokens: Sequence[str], captions: Sequence[str]) -> tuple[list[str], list[str]]:
    """The candidates' tokens as SPICE reads them, and a warning if floods of symbols were cut."""
    texts = [
        first_tokens(within_budget(text, caption)) for text, caption in zip(tokens, captions, strict=True)
    ]
    cut = sum(text != whole for text, whole in zip(texts, tokens, strict=True))
    warning = (
        f"SPICE read only the beginning of {cut:,} of the captions, which have too many words and symbols."
    )
    return texts, [warning] if cut else []


def reference_tuples(references: Sequence[Sequence[str]], journal_path: Path, watch: Watch) -> list[Tuples]:
    """For each image, the tuples of its tokenized references, one reference after the other."""
    stage = "Parsing references for SPICE"
    texts = list(dict.fromkeys(chain.from_iterable(references)))
    if long := sum(first_tokens(text) != text for text in texts):
        logger.warning(
            "SPICE reads only the first %d tokens of %d long reference captions.", MAX_TOKENS, long
        )

    tuples = dict(read_journal(journal_path, tuple[str, Tuples | None]))
    waiting = [text for text in texts if text not in tuples]
    requests = [msgspec.json.encode([first_tokens(text), []]) for text in waiting]
    watch.report(stage, len(tuples), len(texts))
    with append_to_journal(journal_path) as append, closing(_ask(requests, watch, stage)) as answers:
        for text, answer in zip(waiting, answers, strict=True):
            tuples[text] = _decode(answer).tuples
            append([text, tuples[text]])
            watch.report(stage, len(tuples), len(texts))
    if failed := sum(found is None for found in tuples.values()):
        logger.warning(
            "SPICE's parser fails on %d reference captions, which add nothing to their graphs.", failed
        )
    return [[found for text in group for found in tuples[text] or ()] for group in references]


def spice_scores(
    texts: Sequence[str], references: Sequence[Tuples | msgspec.Raw], watch: Watch
) -> tuple[np.ndarray, list[str]]:
    """The F-score of each tokenized candidate against the tuples of its references, and any warning."""
    stage = "SPICE"
    places: dict[str, list[int]] = {}
    for place, text in enumerate(texts):
        places.setdefault(text, []).append(place)
    requests = [
        msgspec.json.encode([text, [references[place] for place in own]]) for text, own in places.items()
    ]
    scores = np.zeros(len(texts))
    failed = 0
    with closing(_ask(requests, watch, stage)) as answers:
        for count, (own, answer) in enumerate(zip(places.values(), map(_decode, answers), strict=True), 1):
            scores[own] = answer.scores
            failed += len(own) if answer.tuples is None else 0
            watch.report(stage, count, len(places))
    warning = f"SPICE's parser fails on {failed:,} of the captions, so their SPICE is 0."
    return scores, [warning] if failed else []


def _ask(requests: Sequence[bytes], watch: Watch, stage: str) -> Generator[bytes, None, None]:
    return ask_java(driver_command(watch, texts=len(requests)), requests, watch, stage)


_decode = msgspec.json.Decoder(_Answer).decode
