"""PTB tokens as pycocoevalcap makes them, with each caption tokenized as if it stood alone."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from mumu_scoring.captions.compiler import NoCompilerError, compiled_driver
from mumu_scoring.captions.jars import tokenizer_jar
from mumu_scoring.captions.java import BRIEF_RUN, ask_java, class_path, java_command, java_failure, run_java
from mumu_scoring.captions.watch import Watch
from mumu_scoring.text_rules import LINE_BREAK

ENGINE = "PTBTokenizer of CoreNLP 3.4.1"

_STAGE = "Tokenizing captions"
_FILES_AT_ONCE = 20_000


def tokenize(captions: Sequence[str], watch: Watch) -> list[str]:
    """Each caption's lower-cased tokens without punctuation, joined by spaces."""
    jar = tokenizer_jar()
    try:
        classes = compiled_driver("Tokenize.java", [jar], watch)
    except NoCompilerError:
        return tokenize_without_driver(captions, watch)
    command = java_command(*BRIEF_RUN, "-Xmx256m", "-cp", class_path([classes, jar]), "Tokenize")
    return _tokenize_distinct(captions, lambda lines: list(ask_java(command, lines, watch, _STAGE)))


def tokenize_without_driver(captions: Sequence[str], watch: Watch) -> list[str]:
    """The same through the tokenizer's own command line, which is slower: each caption is a file."""

    def in_batches(lines: list[bytes]) -> list[bytes]:
        starts = range(0, len(lines), _FILES_AT_ONCE)
        return [out for at in starts for out in _tokenize_files(lines[at : at + _FILES_AT_ONCE], watch)]

    return _tokenize_distinct(captions, in_batches)


def _tokenize_distinct(captions: Sequence[str], tokenizer: Callable[[list[bytes]], list[bytes]]) -> list[str]:
    from pycocoevalcap.tokenizer.ptbtokenizer import PUNCTUATIONS

    dropped = frozenset(PUNCTUATIONS)
    distinct = list(dict.fromkeys(captions))
    answers = tokenizer([LINE_BREAK.sub(" ", caption).encode(errors="replace") for caption in distinct])
    tokens = {
        caption: " ".join([token for token in answer.decode().rstrip().split(" ") if token not in dropped])
        for caption, answer in zip(distinct, answers, strict=True)
    }
    return [tokens[caption] for caption in captions]


def _tokenize_files(lines: Sequence[bytes], watch: Watch) -> list[bytes]:
    with tempfile.TemporaryDirectory(prefix="mumu-") as name:
        folder = Path(name)
        for number, line in enumerate(lines):
            (folder / f"{number}.in").write_bytes(line)
        (folder / "list").write_text("".join(f"{number}.in {number}.out\n" for number in range(len(lines))))
        program = "-cp", class_path([tokenizer_jar()]), "edu.stanford.nlp.process.PTBTokenizer"
        command = java_command(*BRIEF_RUN, *program, "-preserveLines", "-lowerCase", "-ioFileList", "list")
        status, _ = run_java(command, watch, _STAGE, folder=folder)
        outputs = [folder / f"{number}.out" for number in range(len(lines))]
        if status or not all(map(Path.exists, outputs)):
            raise java_failure(_STAGE, status)
        return [output.read_bytes() for output in outputs]
