"""Only what follows a reasoning model's thinking is its answer."""

import dataclasses
import re
from collections.abc import Iterable

from mumu_tracks.messages import Reply

# The tokens that open and close the thinking, in any letter case.
THINKING_MARKS = {
    "<think>": "</think>",  # DeepSeek, Qwen, GLM and most others
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",  # Seed-OSS
    "<mm:think>": "</mm:think>",  # MiniMax
    "[THINK]": "[/THINK]",  # Mistral
    "◁think▷": "◁/think▷",  # Kimi
    "<|begin_of_thought|>": "<|end_of_thought|>",  # OpenThinker
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
    "<|inner_prefix|>": "<|inner_suffix|>",  # Apertus
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<|channel|>analysis": "<|channel|>final<|message|>",  # gpt-oss
}
# The tokens around an answer, which a server leaves in when it is told to keep special tokens.
_TURN_MARKS = (
    "<|return|>",
    "<|end|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|endoftext|>",
    "<turn|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<｜end▁of▁sentence｜>",
    "<|START_RESPONSE|>",
    "<|END_RESPONSE|>",
    "<|assistant_end|>",
    "<|begin_of_solution|>",
    "<|end_of_solution|>",
)


def _any_of(marks: Iterable[str]) -> str:
    return f"(?i:{'|'.join(map(re.escape, marks))})"


# Without its special tokens, gpt-oss writes "analysisWe need to...assistantfinalThe answer is...".
OPENING = re.compile(_any_of(THINKING_MARKS) + r"|\A\s*analysis(?![\sa-z:;,.]|\Z)")
_CLOSING = re.compile(_any_of(THINKING_MARKS.values()) + "|assistantfinal")
_TURN = re.compile(_any_of(_TURN_MARKS))


def without_thinking(reply: Reply, *, opened_in_prompt: bool = False) -> Reply:
    """Thinking that never ends leaves an empty reply that was cut off."""
    *thoughts, answer = _CLOSING.split(reply.text)
    if OPENING.search(answer) or (opened_in_prompt and not thoughts):
        return dataclasses.replace(reply, text="", truncated=True)
    answer = _TURN.sub("", answer)
    return reply if answer == reply.text else dataclasses.replace(reply, text=answer.strip())


def was_opened_in_prompt(reply: Reply) -> bool:
    return bool(_CLOSING.search(reply.text)) and not OPENING.search(reply.text)


def marks_thinking(token: str) -> bool:
    """Whether a tokenizer's special token is a mark of the thinking, or a part of one."""
    return any(token.lower() in mark.lower() for pair in THINKING_MARKS.items() for mark in pair)
