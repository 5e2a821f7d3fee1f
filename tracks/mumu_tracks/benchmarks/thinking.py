"""Only what follows a reasoning model's thinking is its answer."""

import dataclasses
import re

from mumu_tracks.messages import Reply

_TAG = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_MARKS = {
    rf"<{_TAG}>": rf"</{_TAG}>",
    r"\[think\]": r"\[/think\]",
    "◁think▷": "◁/think▷",
    r"<\|begin_of_thought\|>": r"<\|end_of_thought\|>",
    # gpt-oss, whose marks shrink to "assistantfinal" when special tokens are skipped.
    r"<\|channel\|>analysis": r"<\|channel\|>final<\|message\|>|assistantfinal",
}
OPENING = re.compile("|".join(_MARKS), re.IGNORECASE)
CLOSING = re.compile("|".join(_MARKS.values()), re.IGNORECASE)


def without_thinking(reply: Reply, *, opened_in_prompt: bool = False) -> Reply:
    """Thinking that never ends leaves an empty reply that was cut off."""
    *thoughts, answer = CLOSING.split(reply.text)
    if OPENING.search(answer) or (opened_in_prompt and not thoughts):
        return dataclasses.replace(reply, text="", truncated=True)
    return dataclasses.replace(reply, text=answer.strip()) if thoughts else reply


def was_opened_in_prompt(reply: Reply) -> bool:
    return bool(CLOSING.search(reply.text)) and not OPENING.search(reply.text)
