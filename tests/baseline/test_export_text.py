"""What an export has in place of a library must answer as that library does."""

import importlib
import re
import sys

import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

from mumu_baseline.export.code import write_code
from mumu_baseline.export.web import cue_pattern
from mumu_baseline.runtime.text import english
from mumu_scoring import text_rules
from mumu_scoring.rules import load_rules

PIECES = [*"aÉß猫٣_-'’.,!?() \n\x1c\x85\u0301\u200d", "dogs", "selfies", " and ", " The ", "parked"]
TEXTS = st.lists(st.sampled_from(PIECES) | st.characters(), max_size=30).map("".join)


@pytest.fixture(scope="module")
def carried(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    write_code(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield [importlib.import_module(f"unified_runtime.text.{name}") for name in ("text_rules", "english")]
    for name in [name for name in sys.modules if name.startswith("unified_runtime")]:
        del sys.modules[name]


@given(text=TEXTS)
def test_the_carried_text_rules_answer_as_the_evaluators(carried, text):
    def answers(rules, grammar):
        labels = rules.normalize_label(text), rules.without_qualifier(text), rules.single_line(text)
        captions = rules.caption_tokens(text), rules.shorten_caption(text, 4, 25)
        return labels, captions, bool(rules.LATIN_LETTER.search(text)), grammar.noun_phrases(text)

    assert isinstance(carried[0].LATIN_LETTER, re.Pattern)
    assert answers(*carried) == answers(text_rules, english)


def test_the_pages_patterns_find_the_tags_that_the_pipeline_finds():
    labels = [label.replace("_", " ") for labels in load_rules().tags.values() for label in labels]
    forms = "A {}.", "Two {}s", "{}y day", "un{}", "the {}'s edge", "A snow-covered {}", "{}ed"
    captions = [form.format(label) for label in labels for form in forms] + ["People on snowy Beaches"]
    for label in labels:
        pattern = regex.compile(cue_pattern(label), regex.IGNORECASE)
        near = [each for each in captions if label[:3] in each.lower()]
        assert list(filter(pattern.search, near)) == [each for each in near if english.mentions(each, label)]
