import numpy as np
import pytest
import torch

from mumu_baseline.runtime.beams import Beams, beam_search, by_consensus
from mumu_baseline.runtime.constraints import BoxConstraint, Constraint, PhraseConstraint, TextConstraint
from mumu_baseline.runtime.decoding import greedy_search
from mumu_baseline.runtime.generation import ScoredBox, parse_boxes
from mumu_baseline.runtime.postprocessing import fuse_boxes, nms
from tests.baseline.helpers import tiny_florence


@pytest.fixture(scope="module")
def tokens():
    return tiny_florence("model.location_bins=100").tokens


class Script:
    """A decoder that gives each row its own list of probabilities, whatever was written."""

    def __init__(self, rows, convert):
        self.rows, self.convert, self.step = list(np.log(rows, dtype=np.float32)), convert, -1
        self.advance(range(len(rows)), ())

    def advance(self, rows, tokens):
        self.rows, self.step = [self.rows[row] for row in rows], self.step + 1
        self.logits = self.convert(np.stack([row[self.step] for row in self.rows]))


@pytest.fixture(params=[np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def write(request, tokens):
    """write(constraint, steps) gives the answer, where each step maps some tokens to their probabilities."""

    def answer(constraint, steps):
        table = np.full((len(steps), len(tokens.is_text)), 1e-9)
        for row, wanted in zip(table, steps, strict=True):
            row[list(wanted)] = list(wanted.values())
        return greedy_search(Script([table], request.param), [constraint])[0]

    return answer


def boxes_of(answer, tokens):
    return parse_boxes(answer.token_ids, answer.probabilities, tokens)


def random_rows(tokens, count):
    rng = np.random.default_rng(0)
    rows = rng.random((count, 60, len(tokens.is_text))) ** 40 + 1e-30
    rows[..., tokens.locations] *= rng.choice([0.01, 1, 100], (count, 60, 1))
    return rows


@pytest.mark.parametrize("phrases", [None, ("dog", "dog and cat", "red car")])
def test_any_probabilities_give_only_whole_boxes(tokens, phrases):
    constraint = (
        PhraseConstraint(tokens, 60, 0.5, [phrases] * 150) if phrases else BoxConstraint(tokens, 60, 0.5, 150)
    )
    total = 0
    for answer in greedy_search(Script(random_rows(tokens, 150), torch.from_numpy), [constraint]):
        parsed = boxes_of(answer, tokens)
        locations = [token for token in answer.token_ids if tokens.is_location(token)]
        boxes = [locations[start : start + 4] for start in range(0, len(locations) - 3, 4)]
        assert all(x1 < x2 and y1 < y2 for x1, y1, x2, y2 in boxes)
        assert not answer.ended or len(locations) % 4 == 0
        assert all(0 <= item.score <= 1 for item in parsed)
        assert phrases is None or (
            len(parsed) == len(boxes) and {item.label for item in parsed} <= set(phrases)
        )
        total += len(parsed)
    assert total > 300


def test_a_mixed_batch_in_numpy_writes_what_torch_writes_row_by_row(tokens):
    rows, lists = random_rows(tokens, 8), [("dog", "dog and cat"), ("a red car",)]

    def constraints(phrases):
        kinds = TextConstraint(tokens, 20, len(phrases)), BoxConstraint(tokens, 60, 0.5, len(phrases))
        return [*kinds, PhraseConstraint(tokens, 40, 0.9, phrases), Constraint(tokens, 7, len(phrases))]

    together = greedy_search(Script(rows, np.asarray), constraints(lists))
    assert len({len(answer.token_ids) for answer in together}) > 3
    for row, answer in enumerate(together):
        constraint = constraints([lists[row % 2]])[row // 2]
        (alone,) = greedy_search(Script(rows[[row]], torch.from_numpy), [constraint])
        assert (answer.token_ids, answer.ended) == (alone.token_ids, alone.ended)
        assert answer.probabilities == pytest.approx(alone.probabilities, rel=1e-4)
    first, second = (
        beam_search(Script(rows, convert), tokens, 3, 9) for convert in (np.asarray, torch.from_numpy)
    )
    assert [beam.token_ids for row in first for beam in row] == [
        beam.token_ids for row in second for beam in row
    ]


def test_a_model_that_repeats_one_box_is_stopped(tokens, write):
    (dog,), first = tokens.encode("dog"), tokens.locations.start
    box = [{first + corner: 0.9, dog: 0.1} for corner in (10, 10, 60, 60)]
    # After a repeat, only a label can go on.
    answer = write(BoxConstraint(tokens, 400, 0.5), [{dog: 1}, *box, *box, *[{dog: 1}, *box] * 9])
    assert answer.ended
    assert len(boxes_of(answer, tokens)) == 4


def test_a_phrase_is_used_once_and_a_shared_word_counts_once(tokens, write):
    (dog,), first = tokens.encode("dog"), tokens.locations.start
    box = [{first + corner: 1} for corner in (1, 2, 30, 40)]
    phrases = [["dog", "dog and cat", "dog and a man"]]
    steps = [{dog: 1}, {tokens.encode("dog and")[1]: 0.4, first + 1: 0.6}, *box[1:], {dog: 1}, *box * 9]
    parsed = boxes_of(write(PhraseConstraint(tokens, 20, 0.5, phrases), steps), tokens)
    assert parsed[0].label == "dog" and parsed[1].label.startswith("dog and")


def test_confidence_comes_from_the_label_and_the_mass_near_each_coordinate(tokens, write):
    (dog,), (cat,), first = tokens.encode("dog"), tokens.encode("cat"), tokens.locations.start
    steps = [
        {dog: 0.8, cat: 0.2},
        # No single location beats the word, but together they do.
        {cat: 0.3, first + 10: 0.25, first + 11: 0.2, first + 50: 0.249, first + 80: 0.001},
        {first + 20: 1.0},
        {first + 5: 0.9, first + 70: 0.1},
        {first + 90: 0.5, first + 40: 0.4, cat: 0.1},
        {tokens.end: 1.0},
    ]
    (box,) = boxes_of(write(BoxConstraint(tokens, 50, 0.5), steps), tokens)
    assert (box.label, box.box) == ("dog", pytest.approx((0.105, 0.205, 0.705, 0.905)))
    assert box.score == pytest.approx(0.8 * (0.45 * 1.0 * 0.1 * 0.5) ** 0.25, rel=1e-5)


@pytest.mark.parametrize(("stop_probability", "boxes"), [(0.5, 0), (0.9, 1)])
def test_the_stop_probability_decides_on_a_doubtful_box(tokens, write, stop_probability, boxes):
    (dog,), first = tokens.encode("dog"), tokens.locations.start
    steps = [{tokens.end: 0.7, dog: 0.3}, *({first + n: 1.0} for n in (1, 2, 30, 40)), {tokens.end: 1.0}]
    answer = write(PhraseConstraint(tokens, 50, stop_probability, [["dog"]]), steps)
    assert len(boxes_of(answer, tokens)) == boxes


def test_a_caption_is_never_empty_and_holds_no_location_or_loop(tokens, write):
    (dog,), (cat,) = tokens.encode("dog"), tokens.encode("cat")
    steps = [{tokens.end: 0.5, tokens.locations.start: 0.4, cat: 0.1}, *[{dog: 0.9, tokens.end: 0.1}] * 50]
    assert tokens.decode(write(TextConstraint(tokens, 50), steps).token_ids) == "cat dog dog dog dog dog"
    strict = TextConstraint(tokens, 50, no_repeat=2)
    assert tokens.decode(write(strict, steps).token_ids) == "cat dog"


def test_nms_is_class_wise():
    box, near, far = (0.1, 0.1, 0.5, 0.5), (0.1, 0.1, 0.5, 0.52), (0.6, 0.6, 0.9, 0.9)
    parsed = [
        ScoredBox("dog", 0.5, box),
        ScoredBox("dog", 0.9, near),
        ScoredBox("cat", 0.4, box),
        ScoredBox("dog", 0.2, far),
    ]
    assert nms(parsed, 0.7) == parsed[1:]


def test_two_views_are_fused_by_confidence():
    first = [ScoredBox("dog", 0.6, (0.0, 0.0, 0.4, 0.4)), ScoredBox("cat", 0.6, (0.5, 0.5, 0.9, 0.9))]
    dog, cat, car = fuse_boxes(
        first, [ScoredBox("dog", 0.2, (0.04, 0.0, 0.48, 0.4)), ScoredBox("car", 0.2, first[1].box)]
    )
    assert (dog.score, *dog.box) == pytest.approx((0.4, 0.01, 0, 0.42, 0.4))
    assert (cat.score, car.score) == (0.3, 0.1)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_consensus_prefers_the_text_that_the_others_agree_with(convert):
    ids = np.array([[[7, 8, 9, 0], [1, 2, 4, 0], [1, 2, 3, 0], [5, 2, 3, 0], [7, 8, 9, 0]]])
    scores = np.array([[-1, -2, -3, -4, -np.inf]], np.float32)
    ranked = by_consensus(Beams(*map(convert, (ids, scores, ids, scores))), end=0)
    assert ranked.finished_ids[0, 0].tolist() == [1, 2, 3, 0] and ranked.finished_scores[0, -1] == -np.inf
