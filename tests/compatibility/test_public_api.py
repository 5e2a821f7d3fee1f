import pytest

from tests.compatibility.public_api import argument_words, broken, current, recorded


def test_no_public_name_argument_or_flag_has_gone():
    assert broken(recorded(), current()) == {}


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        (lambda path, skip=(), engine="fast": None, False),
        (lambda path, engine="fast", skip=(): None, True),
        (lambda file, skip=(): None, True),
        (lambda path, skip: None, True),
    ],
)
def test_only_a_change_that_breaks_a_caller_counts(later, breaks):
    promised = {"score": argument_words(lambda path, skip=(): None)}
    assert bool(broken(promised, {"score": argument_words(later)})) == breaks
