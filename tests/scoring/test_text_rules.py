import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mumu_scoring.text_rules import CONTROL, LINE_BREAK, caption_tokens, label_lookup, shorten_caption


@pytest.mark.parametrize(
    ("caption", "count"),
    [
        ("João", 1),
        (unicodedata.normalize("NFD", "João"), 1),
        ("t-shirt", 1),
        ("t\u2010shirt", 1),
        ("t\u2011shirt", 1),
        ("dog’s", 1),
        ("rock'n'roll", 1),
        ("3.5", 2),
        ("a--b", 2),
        ("a–b", 2),
        ("...", 0),
        ("🐕", 0),
        ("'quoted' -dash-", 2),
        ("हिन्दी", 1),
        ("ｆｕｌｌ　ｗｉｄｔｈ", 2),
    ],
)
def test_token_counts(caption, count):
    assert len(caption_tokens(caption)) == count


@given(st.text(), st.text())
def test_a_space_keeps_the_tokens_of_both_sides(left, right):
    assert len(caption_tokens(f"{left} {right}")) == len(caption_tokens(left)) + len(caption_tokens(right))


@given(st.text(max_size=200), st.integers(1, 10), st.integers(1, 60))
def test_a_shortened_caption_is_legal_and_stays_as_it_is(caption, tokens, characters):
    short = shorten_caption(caption, tokens, characters)
    assert len(short) <= characters
    assert len(caption_tokens(short)) <= tokens
    assert not CONTROL.search(short) and not LINE_BREAK.search(short)
    assert shorten_caption(short, tokens, characters) == short.strip()


@pytest.mark.parametrize(
    ("caption", "short"),
    [
        ("A dog sits on grass. It has a red collar and a bell.", "A dog sits on grass."),
        ("A big brown dog sits on grass, while two cats watch it", "A big brown dog sits on grass."),
        ("A big old brown dog sits quietly on the green grass", "A big old brown dog sits quietly."),
    ],
)
def test_cuts_fall_at_a_boundary(caption, short):
    assert shorten_caption(caption, 9, 300) == short


def test_names_come_before_synonyms_and_shared_synonyms_match_nothing():
    lookup = label_lookup(
        [("car_(automobile)", ["Auto"]), ("bat_(animal)", []), ("bat_(club)", ["club"]), ("club", [])]
    )
    assert lookup == {
        "car (automobile)": 0,
        "car": 0,
        "auto": 0,
        "bat (animal)": 1,
        "bat (club)": 2,
        "club": 3,
    }
