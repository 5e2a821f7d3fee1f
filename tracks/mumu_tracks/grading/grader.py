"""From stored answers and the right ones to a result."""

import dataclasses
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import msgspec

from mumu_scoring.common.errors import MumuError
from mumu_scoring.version import __version__
from mumu_tracks.benchmarks.cmmu import BLANKS
from mumu_tracks.benchmarks.mmlu_pro import EXAMPLE_SPLIT
from mumu_tracks.benchmarks.thinking import was_opened_in_prompt, without_thinking
from mumu_tracks.benchmarks.track import Question, Shift, Track
from mumu_tracks.benchmarks.variant import Variant
from mumu_tracks.context import Context
from mumu_tracks.files.records import QaRecord
from mumu_tracks.grading import cmmu_original
from mumu_tracks.grading.answer_sets import AnswerSet
from mumu_tracks.grading.judge import Judge
from mumu_tracks.grading.results import EXTRACTIONS, Mark, Result, Tally, check_extraction, tally
from mumu_tracks.grading.stored import StoredAnswer, latest_answers
from mumu_tracks.messages import Reply

_SHOWN_IDS = 3
_MIN_REPLIES_TO_INFER_TEMPLATE = 10


@dataclass(frozen=True)
class _Answered:
    question: Question
    answers: dict[Shift, StoredAnswer]


def grade(
    answer_set: AnswerSet,
    key: Mapping[str, Question] | None = None,
    *,
    guess_seed: int | None = None,
    judge: Judge | None = None,
    extraction: str = "official",
) -> Result:
    """With a `key`, only ids and replies are taken from the answers. Without, they carry their rows."""
    track, notes = answer_set.track, list(answer_set.notes)
    check_extraction(extraction)
    answers = _after_thinking(answer_set.answers, notes)
    if answer_set.original_cmmu and key is not None:
        answers = list(latest_answers(cmmu_original.regroup(answers, key)).values())
    context = _with_variant_settled(answer_set.context, track, answers)
    if key is None:
        questions = {answer.id: _own_question(answer_set, answer) for answer in answers}
    else:
        questions = dict(key)
        answers = _fitting_the_key(track, answers, key, answer_set.source, notes)
    answered = _fully_answered(track, context.variant, questions, answers, notes)
    if not answered:
        raise MumuError(f"{answer_set.source} holds no question with all of its answers.")

    marks_by_rule = {
        name: [_mark(track, context.variant, item, guess_seed, name == "strict") for item in answered]
        for name in EXTRACTIONS
    }
    readings = zip(*marks_by_rule.values(), strict=True)
    differing = sum(len({mark.prediction for mark in reading}) > 1 for reading in readings)
    blanks = [item for item in answered if item.question.groups.get("type") == BLANKS]
    graded = any(item.question.answer for item in answered)
    if judge and graded:
        replies = [(item.question, reply) for item in blanks if (reply := item.answers[None].reply)]
        scores = judge.scores(replies)
        for marks in marks_by_rule.values():
            marks[:] = [_judged(mark, scores[mark.id]) if mark.id in scores else mark for mark in marks]
    marks = marks_by_rule[extraction]

    samples = any(item.question.is_sample for item in answered)
    size = track.splits[track.split(context.variant)]
    expected = len(key) if key else context.data.questions if context.data else size
    if context.variant.split == EXAMPLE_SPLIT and context.variant.protocol == "cot" and context.model.backend:
        notes.append(
            "The validation questions are the five-shot examples, so each was shown only the other four."
        )
    if not graded:
        expected = len(marks)
        notes.append(
            "The file holds no right answers, so its replies are only read. Pass --data to grade them."
        )
    elif (key or context.data) and expected != size and not samples:
        notes.append(f"The data has {expected:,} questions, and the published {track.title} has {size:,}.")
    overall = tally(marks, graded)
    received = [mark.score for mark in marks if not mark.failed]
    return Result(
        **msgspec.structs.asdict(overall),
        accuracy_of_answered=fmean(received) if received and graded else None,
        truncated=sum(mark.truncated for mark in marks),
        expected=expected,
        partial=len(received) < expected or overall.errors > 0,
        samples=samples,
        blanks_graded_by=(judge.label if judge else "match") if blanks and graded else None,
        guess_seed=guess_seed,
        extraction=extraction,
        by_extraction={name: tally(marks_by_rule[name], graded) for name in marks_by_rule},
        read_differently=differing,
        source=answer_set.source,
        context=context,
        graded_by_version=__version__,
        notes=notes,
        breakdowns=_breakdowns(answered, marks, graded),
        marks=marks,
    )


def _after_thinking(answers: Sequence[StoredAnswer], notes: list[str]) -> list[StoredAnswer]:
    """Remove the thinking from each reply.

    If the prompt opens it, an unfinished reply has no tag at all. The other replies show if that is so.
    """
    replies = [answer.reply for answer in answers if answer.reply]
    opened = sum(map(was_opened_in_prompt, replies))
    all_think = opened >= _MIN_REPLIES_TO_INFER_TEMPLATE and opened > len(replies) / 2
    if all_think and opened < len(replies):
        notes.append("Most replies only close their thinking, so those that do not are counted as cut off.")

    def final(reply: Reply) -> Reply:
        return without_thinking(reply, opened_in_prompt=all_think or (opened > 0 and reply.truncated))

    return [dataclasses.replace(answer, reply=answer.reply and final(answer.reply)) for answer in answers]


def _with_variant_settled(context: Context, track: Track, answers: Sequence[StoredAnswer]) -> Context:
    """Decide what grading depends on and a file does not state. Published MMLU-Pro files are five-shot."""
    assumed = Variant(
        protocol="cot" if track.defaults.protocol else None,
        shift_check=None if track.defaults.shift_check is None else any(a.shift is not None for a in answers),
    )
    return msgspec.structs.replace(context, variant=context.variant.over(assumed))


def _own_question(answer_set: AnswerSet, answer: StoredAnswer) -> Question:
    if answer_set.original_cmmu:
        return cmmu_original.question_without_key(answer)
    if "answer" not in answer.record.values:
        raise MumuError(f"{answer.record.where} has no right `answer`. Name the questions with --data.")
    return answer_set.track.question(answer.record)


def _fitting_the_key(
    track: Track, answers: Sequence[StoredAnswer], key: Mapping[str, Question], source: str, notes: list[str]
) -> list[StoredAnswer]:
    """Leave out the answers whose right option stood under another letter than in the key."""
    if unknown := [answer for answer in answers if answer.id not in key]:
        ids = ", ".join(f'"{answer.id[:80]}"' for answer in unknown[:_SHOWN_IDS])
        raise MumuError(
            f"{unknown[0].record.where} has an unknown id. The data lacks {len(unknown):,} of the file's ids "
            f"({ids}). Are the answers to another split or revision, or to the samples?"
        )
    shown = [_shown_options(track, answer, key[answer.id]) for answer in answers]
    differing = sum(options != key[answer.id].options for answer, options in zip(answers, shown, strict=True))
    if differing > len(answers) / 2:
        raise MumuError(
            f"{source} shows other options than the data for {differing:,} of {len(answers):,} questions, "
            "so its letters mean something else. Is it of another setting?"
        )
    kept = [
        answer
        for answer, options in zip(answers, shown, strict=True)
        if not _right_option_moved(key[answer.id], options)
    ]
    if differing:
        notes.append(
            f"Answers that show other options than the data has: {differing:,}. "
            f"Left out, because the right option has another letter: {len(answers) - len(kept):,}."
        )
    return kept


def _shown_options(track: Track, answer: StoredAnswer, question: Question) -> tuple[str, ...]:
    shown = answer.record.values.get("options")
    if not shown or not question.options or shown == question.record.values.get("options"):
        return question.options
    return track.question(QaRecord(question.record.values | {"options": shown}, answer.record.where)).options


def _right_option_moved(question: Question, shown: tuple[str, ...]) -> bool:
    shown_by_letter = dataclasses.replace(question, options=shown).options_by_letter
    return any(
        text in shown and shown_by_letter.get(letter) != text
        for letter, text in question.options_by_letter.items()
        if letter in question.answer
    )


def _fully_answered(
    track: Track,
    variant: Variant,
    questions: Mapping[str, Question],
    answers: Sequence[StoredAnswer],
    notes: list[str],
) -> list[_Answered]:
    by_id: dict[str, _Answered] = {}
    for answer in answers:
        question = questions[answer.id]
        if answer.shift not in track.shifts(question, variant):
            problem = (
                "has no `shift`, which ShiftCheck needs" if answer.shift is None else "has a wrong `shift`"
            )
            raise MumuError(f'{answer.record.where}: the answer to "{answer.id}" {problem}.')
        by_id.setdefault(answer.id, _Answered(question, {})).answers[answer.shift] = answer
    whole = [
        item for item in by_id.values() if len(item.answers) == len(track.shifts(item.question, variant))
    ]
    if len(whole) < len(by_id):
        notes.append(f"Questions left out because a rotation is missing: {len(by_id) - len(whole):,}.")
    return whole


def _mark(track: Track, variant: Variant, item: _Answered, guess_seed: int | None, strict: bool) -> Mark:
    question = item.question
    guesses = track.possible_guesses(question)
    chance = (1 / len(guesses)) ** len(item.answers) if guesses else 0.0
    replies = {shift: answer.reply for shift, answer in item.answers.items() if answer.reply}
    if len(replies) < len(item.answers):
        return Mark(question.id, None, 0.0, chance, failed=True)
    reading = track.read(question, variant, replies, strict)
    score = reading.score
    if reading.prediction is None and guess_seed is not None and guesses:
        # Seeded by the id, so that a guess does not depend on the other questions or on their order.
        dice = random.Random(ascii((guess_seed, question.id)))
        score = float({dice.choice(guesses) for _ in replies} == {"".join(question.answer)})
    truncated = any(reply.truncated for reply in replies.values())
    return Mark(question.id, reading.prediction, score, chance, truncated=truncated)


def _judged(mark: Mark, score: float) -> Mark:
    """The mark with the judge's score. A judged reply never counts as unparsed."""
    return msgspec.structs.replace(mark, score=score, prediction=mark.prediction or "(read by the judge)")


def _breakdowns(
    answered: Sequence[_Answered], marks: Sequence[Mark], graded: bool
) -> dict[str, dict[str, Tally]]:
    groups: dict[str, dict[str, list[Mark]]] = {}
    for item, mark in zip(answered, marks, strict=True):
        for group, name in item.question.groups.items():
            groups.setdefault(group, {}).setdefault(name, []).append(mark)
    return {
        group: {name: tally(members[name], graded) for name in sorted(members)}
        for group, members in groups.items()
    }
