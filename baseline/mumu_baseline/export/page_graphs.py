"""What the predictor does around the model, as graphs for the page: resizing, searching, choosing tags."""

from typing import Any, NoReturn

import onnx
import torch
from PIL import Image
from torch import Tensor, nn

from mumu_baseline.export.tracing import OPSET, Graph, Tensors, trace
from mumu_baseline.runtime.beams import Beams, by_consensus, extend_beams, first_beams
from mumu_baseline.runtime.constraints import TextConstraint
from mumu_baseline.runtime.decoding import token_probabilities
from mumu_baseline.runtime.onnx_model import NEXT
from mumu_baseline.runtime.postprocessing import Postprocessor, choose_tags
from mumu_baseline.runtime.settings import Architecture, PredictOptions, Settings
from mumu_baseline.runtime.tokens import Tokens


def resize_graph(architecture: Architecture) -> onnx.ModelProto:
    """From a canvas's pixels to the model's, as Pillow resizes: across and then down, rounding each time.

    Browsers have filters of their own, which would change the results. `covered` is the share of the square's
    height and width that is not padding.
    """
    size = architecture.image_size
    mode = "linear" if architecture.resample == Image.Resampling.BILINEAR else "cubic"
    options = f'mode = "{mode}", antialias = 1, cubic_coeff_a = -0.5, exclude_outside = 1'
    return onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : {OPSET}]>
        resize (uint8[1, height, width, 4] photo) => (uint8[1, 3, {size}, {size}] pixels, float[2] covered)
        <int64[1] first = {{0}}, int64[1] last = {{3}}, int64[1] side = {{{size}}},
         int64 pads = {{{int(architecture.pads)}}}, int64[6] unpadded = {{0, 0, 0, 0, 0, 0}},
         int64[4] square = {{1, 3, {size}, {size}}},
         float half = {{0.5}}, float black = {{0}}, float white = {{255}}> {{
            colours = Slice(photo, first, last, last)
            planes = Transpose <perm = [0, 3, 1, 2]> (colours)
            sides = Shape <start = 2> (planes)
            longest = ReduceMax(sides)
            gaps = Sub(longest, sides)
            margins = Mul(gaps, pads)
            all_margins = Concat <axis = 0> (unpadded, margins)
            padded = Pad(planes, all_margins)
            padded_sides = Shape <start = 2> (padded)
            part = Cast <to = 1> (sides)
            whole = Cast <to = 1> (padded_sides)
            covered = Div(part, whole)

            values = Cast <to = 1> (padded)
            outer = Shape <end = 3> (values)
            strip = Concat <axis = 0> (outer, side)
            across = Resize <{options}> (values, "", "", strip)
            across_raised = Add(across, half)
            across_rounded = Floor(across_raised)
            across_clipped = Clip(across_rounded, black, white)
            down = Resize <{options}> (across_clipped, "", "", square)
            down_raised = Add(down, half)
            down_clipped = Clip(down_raised, black, white)
            pixels = Cast <to = 2> (down_clipped)
        }}""")


def search_graph(tokens: Tokens, options: PredictOptions, limit: int) -> onnx.ModelProto:
    """One step of the beam search, which with one beam is the greedy one. Step 0 ignores the given beams."""
    width = options.beams
    first = Beams._make(map(torch.from_numpy, first_beams(1, width, limit, tokens.end)))
    is_allowed, rule = (
        torch.from_numpy(tokens.is_allowed),
        TextConstraint(tokens, limit, 1, options.no_repeat_ngram),
    )
    rule.move_to_device_of(is_allowed)

    def search(logits: Tensor, step: Tensor, **given: Tensor) -> Tensors:
        beams = Beams._make(torch.where(step == 0, *pair) for pair in zip(first, given.values(), strict=True))
        beams, parents, chosen, is_done = extend_beams(
            beams, token_probabilities(logits, is_allowed), rule, step
        )
        carried = {NEXT + name: value for name, value in beams._asdict().items()}
        return {
            "parents": parents,
            "tokens": chosen,
            "done": is_done,
            "best": (by_consensus(beams, tokens.end) if options.consensus else beams).finished_ids[0, 0],
            **carried,
        }

    inputs = {"logits": torch.zeros(width, len(is_allowed)), "step": torch.tensor(0)}
    return _traced(Graph(search, inputs | {name: value.clone() for name, value in first._asdict().items()}))


def tags_graph(settings: Settings) -> onnx.ModelProto:
    """From the tags' probabilities, and whether the caption names each, to those that are given."""
    postprocessor, names = Postprocessor(settings), settings.tag_names
    plain, cued = (
        torch.tensor([postprocessor.threshold(name, is_named=is_named) for name in names])
        for is_named in (False, True)
    )

    def choose(probabilities: Tensor, named: Tensor) -> Tensors:
        thresholds = torch.where(named, cued, plain)
        return {"given": choose_tags(probabilities[0], thresholds, postprocessor.conflicts)}

    inputs = {"probabilities": torch.zeros(1, len(names)), "named": torch.zeros(len(names), dtype=torch.bool)}
    return _traced(Graph(choose, inputs))


def _traced(graph: Graph) -> onnx.ModelProto:
    def refuse(*_arguments: Any) -> NoReturn:
        raise TypeError("a rule reads an array's value in Python, which a graph would fix at its example")

    return trace(nn.Identity(), graph, dict.fromkeys((Tensor.__bool__, Tensor.item, Tensor.tolist), refuse))
