import numpy as np
import pytest

from benchmarks.prediction import wrap
from mumu_baseline.runtime.boxes import ScoredBox, average_views, parse_boxes, suppress_overlaps
from mumu_baseline.runtime.generation.constraints import BoxConstraint, TextConstraint
from tests.baseline.helpers import tiny_florence


@pytest.fixture(scope="module")
def tokens():
    return wrap(tiny_florence("model.location_bins=100")).backbone.tokens


def chances(tokens, wanted):
    row = np.where(tokens.is_writable, 1e-9, 0).astype(np.float32)
    for token, chance in wanted.items():
        row[token] = chance
    return row


def drive(constraint, rows):
    for row in rows:
        if not constraint.write(row):
            break
    return parse_boxes(constraint.written, constraint.probabilities, constraint.tokens)


@pytest.mark.parametrize("phrases", [None, ("dog", "dog and cat", "red car")])
def test_any_probabilities_give_only_whole_boxes(tokens, phrases):
    rng, total = np.random.default_rng(0), 0
    for _ in range(150):
        rows = rng.random((60, len(tokens.is_text))) ** 40 * tokens.is_writable + 1e-30 * tokens.is_writable
        rows[:, tokens.locations] *= rng.choice([0.01, 1, 100], (60, 1))
        constraint = BoxConstraint(tokens, 60, 0.5, phrases)
        found = drive(constraint, rows / rows.sum(axis=1, keepdims=True))
        places = [token for token in constraint.written if tokens.is_location(token)]
        boxes = [places[start : start + 4] for start in range(0, len(places) - 3, 4)]
        assert all(x1 < x2 and y1 < y2 for x1, y1, x2, y2 in boxes)
        assert not constraint.ended or len(places) % 4 == 0
        assert all(0 <= item.score <= 1 for item in found)
        assert phrases is None or (
            len(found) == len(boxes) and {item.label for item in found} <= set(phrases)
        )
        total += len(found)
    assert total > 300


def test_a_model_that_repeats_one_box_is_stopped(tokens):
    (dog,), first = tokens.encode("dog"), tokens.locations.start
    constraint = BoxConstraint(tokens, 400, 0.5)
    while constraint.write(
        chances(
            tokens,
            {dog: 0.1, first + (10, 10, 60, 60)[sum(map(tokens.is_location, constraint.written)) % 4]: 0.9},
        )
    ):
        pass
    assert constraint.ended
    assert len(constraint.written) <= 4 * 5


def test_confidence_comes_from_the_label_and_the_mass_near_each_coordinate(tokens):
    (dog,), (cat,), first = tokens.encode("dog"), tokens.encode("cat"), tokens.locations.start
    rows = [
        {dog: 0.8, cat: 0.2},
        # No single location beats the word, but together they do.
        {cat: 0.3, first + 10: 0.25, first + 11: 0.2, first + 50: 0.25 - 1e-3},
        {first + 20: 1.0},
        {first + 5: 0.9, first + 70: 0.1},
        {first + 90: 0.5, first + 40: 0.4},
        {tokens.end: 1.0},
    ]
    (found,) = drive(BoxConstraint(tokens, 50, 0.5), [chances(tokens, row) for row in rows])
    assert (found.label, found.box) == ("dog", pytest.approx((0.105, 0.205, 0.705, 0.905)))
    assert found.score == pytest.approx(0.8 * (0.45 * 1.0 * 0.1 * 0.5) ** 0.25)


@pytest.mark.parametrize(("stop_probability", "boxes"), [(0.5, 0), (0.9, 1)])
def test_the_stop_probability_decides_on_a_doubtful_box(tokens, stop_probability, boxes):
    (dog,), first = tokens.encode("dog"), tokens.locations.start
    rows = [{tokens.end: 0.7, dog: 0.3}, *({first + n: 1.0} for n in (1, 2, 30, 40)), {tokens.end: 1.0}]
    assert (
        len(drive(BoxConstraint(tokens, 50, stop_probability, ["dog"]), [chances(tokens, r) for r in rows]))
        == boxes
    )


def test_a_caption_is_never_empty_and_holds_no_location_or_loop(tokens):
    (dog,), (cat,) = tokens.encode("dog"), tokens.encode("cat")
    constraint = TextConstraint(tokens, 50)
    constraint.write(chances(tokens, {tokens.end: 0.5, tokens.locations.start: 0.4, cat: 0.1}))
    drive(constraint, [chances(tokens, {dog: 0.9, tokens.end: 0.1})] * 50)
    assert tokens.decode(constraint.written) == "cat dog dog dog dog dog"


def test_nms_is_class_wise():
    box, near, far = (0.1, 0.1, 0.5, 0.5), (0.1, 0.1, 0.5, 0.52), (0.6, 0.6, 0.9, 0.9)
    found = [
        ScoredBox("dog", 0.5, box),
        ScoredBox("dog", 0.9, near),
        ScoredBox("cat", 0.4, box),
        ScoredBox("dog", 0.2, far),
    ]
    assert suppress_overlaps(found, 0.7) == found[1:]


def test_two_views_are_averaged_by_confidence():
    first = [ScoredBox("dog", 0.6, (0.0, 0.0, 0.4, 0.4)), ScoredBox("cat", 0.6, (0.5, 0.5, 0.9, 0.9))]
    dog, cat, car = average_views(
        first, [ScoredBox("dog", 0.2, (0.04, 0.0, 0.48, 0.4)), ScoredBox("car", 0.2, first[1].box)]
    )
    assert (dog.score, *dog.box) == pytest.approx((0.4, 0.01, 0, 0.42, 0.4))
    assert (cat.score, car.score) == (0.3, 0.1)
