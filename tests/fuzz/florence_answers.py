"""A finding is any error, or an illegal box or caption, from whatever a model in Florence-2's form writes."""

import atheris

from tests.fuzz.harness import fuzz

with atheris.instrument_imports(include=["mumu_baseline.runtime"]):
    from mumu_baseline.runtime.english import singular
    from mumu_baseline.runtime.generation import Text, parse_boxes
    from mumu_baseline.runtime.postprocessing import choose_caption, fuse_boxes, nms
    from mumu_baseline.runtime.settings import OutputLimits

from mumu_scoring import load_rules
from mumu_scoring.submission.checks import prediction_faults
from tests.baseline.helpers import tiny_florence
from tests.scoring.samples import box, prediction

RULES = load_rules()
LIMITS = OutputLimits(detections=300, caption_characters=300, caption_tokens=30, label_characters=200)
TOKENS = tiny_florence("model.location_bins=1000").tokens
SEEDS = [
    "<s>dog<loc_1><loc_20><loc_300><loc_999><loc_5><loc_5><loc_5><loc_5>Red cars<loc_9><loc_8><loc_7></s>",
    "</s><s>The image shows João’s two dogs, which run on a beach. " + "It is a sunny day and " * 8,
]


def check(folder, content):
    text = content.decode(errors="ignore")
    token_ids = TOKENS.tokenizer.encode(text, add_special_tokens=False)
    chances = [content[place % len(content)] % 32 / 31 for place in range(len(token_ids))]
    boxes = parse_boxes(token_ids, chances, TOKENS)
    merged = nms(fuse_boxes(boxes, boxes[::-1][:-1]), 0.5)
    assert all(0 <= side <= 1 for item in merged for side in item.box)
    assert all(isinstance(singular(item.label), str) for item in merged)
    caption = choose_caption([Text(text, 0.0, len(content) % 2 == 0)], merged, 1.0, LIMITS)
    detections = [box("thing", *item.box, score=item.score) for item in merged[:300]]
    assert not prediction_faults(prediction("a", detections, caption), RULES)


if __name__ == "__main__":
    fuzz(
        check,
        SEEDS,
        ["<loc_0>", "<loc_999>", "<loc_1000>", "<pad>", "</s>", "\u2028", "ﷺ", "½", "İ", "(", ". "],
    )
