"""A run's model as an answerer of free questions, for the QA tracks."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image

from mumu_baseline.assembly import Assembly, load_trained
from mumu_baseline.pretrained import one_tile
from mumu_baseline.runs import load_run
from mumu_baseline.runtime.decoding import write_all
from mumu_baseline.runtime.images import as_rgb, to_pixels
from mumu_baseline.runtime.model import best_device
from mumu_baseline.runtime.writers import TextWriter

Part = str | Image.Image


class Answerer:
    def __init__(self, assembly: Assembly) -> None:
        precision = assembly.settings.predict.precision
        self._backbone = assembly.model.for_inference(precision, best_device(precision)).backbone
        self._processor = assembly.processor

    @torch.no_grad()
    def answer(self, parts: Sequence[Part], max_new_tokens: int) -> str:
        """Answer greedily. A question that is too long for Florence-2 loses its beginning."""
        parts = [part if isinstance(part, str) else as_rgb(part) for part in parts]
        if self._backbone.architecture.family == "chat":
            return self._chat_answer(parts, max_new_tokens)
        return self._florence_answer(parts, max_new_tokens)

    def _chat_answer(self, parts: Sequence[Part], limit: int) -> str:
        backbone, tokens = self._backbone, self._backbone.tokens
        image_mark = self._processor.image_token
        content = [
            {"type": "text", "text": part.replace(image_mark, "")}
            if isinstance(part, str)
            else {"type": "image"}
            for part in parts
        ]
        text = self._processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        images = [part for part in parts if not isinstance(part, str)]
        pictures = {"images": [images], **one_tile(backbone.network)} if images else {}
        inputs = self._processor(text=[text], return_tensors="pt", **pictures).to(
            backbone.device, backbone.dtype
        )
        written = backbone.network.generate(
            **inputs,
            max_new_tokens=limit,
            do_sample=False,
            eos_token_id=tokens.end,
            suppress_tokens=list(range(tokens.locations.start, tokens.locations.stop)),
        )[0, inputs["input_ids"].shape[1] :]
        return tokens.decode([token for token in written.tolist() if tokens.is_text[token]])

    def _florence_answer(self, parts: Sequence[Part], limit: int) -> str:
        backbone, tokens = self._backbone, self._backbone.tokens
        architecture = backbone.architecture
        features = torch.zeros(0, architecture.feature_width, device=backbone.device)
        if images := [part for part in parts if not isinstance(part, str)]:
            sheet = _contact_sheet(images, architecture.image_size)
            features = backbone.encode_images(to_pixels(sheet, architecture)[None])[0]
        room = backbone.positions - len(features) - 2
        prompt = tokens.encode(" ".join(part for part in parts if isinstance(part, str)))[-room:]
        writer = TextWriter(tokens, min(limit, backbone.longest_answer))
        write_all(backbone.start([features], [prompt]), [writer])
        return tokens.decode(writer.written)


def _contact_sheet(images: Sequence[Image.Image], size: int) -> Image.Image:
    """Florence-2 has room for one image, so several are laid out in reading order."""
    if len(images) == 1:
        return images[0]
    columns = math.ceil(math.sqrt(len(images)))
    sheet = Image.new("RGB", (columns * size, math.ceil(len(images) / columns) * size), "white")
    for place, image in enumerate(images):
        sheet.paste(image.resize((size, size)), (place % columns * size, place // columns * size))
    return sheet


def load_answerer(run_folder: Path | str, *, adapted: bool = True) -> Answerer:
    """Without `adapted`, the run's model as it was before fine-tuning."""
    return Answerer(load_trained(load_run(run_folder), adapted=adapted))
