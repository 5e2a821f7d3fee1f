"""CIDEr-D (Vedantam et al. 2015) on arrays, with the values that pycocoevalcap gives."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

ENGINE = "CIDEr-D as in pycocoevalcap 1.2"

_ORDERS = 4
_LENGTH_SIGMA = 6.0
_SCALE = 10.0


def cider_scores(
    candidates: Sequence[str], rows: Sequence[int], references: Sequence[Sequence[str]]
) -> np.ndarray:
    """Score candidates[i] against references[rows[i]]. All texts are tokens joined by spaces.

    Document frequencies come from all of `references`. Rows are distinct.
    """
    texts = [text.split() for text in chain(chain.from_iterable(references), candidates)]
    references_per_image = np.array([len(group) for group in references])
    image_of = np.repeat(np.arange(len(references)), references_per_image)
    first_candidate = len(image_of)
    # Each reference's rival is the text that it is compared with: its image's candidate, or -1 for none.
    candidate_of = np.full(len(references), -1)
    candidate_of[list(rows)] = first_candidate + np.arange(len(candidates))
    rival = candidate_of[image_of]

    lengths = np.array([len(text) for text in texts])
    similarity = np.zeros(first_candidate)
    for text_of, gram_of in _grams(texts, lengths):
        similarity += _clipped_cosines(text_of, gram_of, image_of, rival, len(texts))
    # pycocoevalcap measures a length in bigrams, so texts of no word and of one are equally long.
    bigrams = np.maximum(lengths - 1, 0)
    gaps = bigrams[:first_candidate] - bigrams[rival]
    similarity *= np.exp(-(gaps**2) / (2 * _LENGTH_SIGMA**2))
    means = np.bincount(image_of, similarity, len(references)) / references_per_image
    return _SCALE / _ORDERS * means[list(rows)]


def _grams(texts: Sequence[Sequence[str]], lengths: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each order, the text and the number of every n-gram that occurs."""
    tokens = list(chain.from_iterable(texts))
    # Numbers in alphabetical order keep each text's sums in one order, whatever the other texts are.
    vocabulary = {word: number for number, word in enumerate(sorted(set(tokens)))}
    words = np.fromiter(map(vocabulary.__getitem__, tokens), np.int64, len(tokens))
    text_of = np.repeat(np.arange(len(texts)), lengths)
    text_ends = np.cumsum(lengths)[text_of]
    starts, grams = np.arange(len(words)), words
    yield text_of, grams
    for last in range(1, _ORDERS):
        fits = starts + last < text_ends[starts]
        starts = starts[fits]
        _, grams = np.unique(grams[fits] * len(vocabulary) + words[starts + last], return_inverse=True)
        yield text_of[starts], grams


def _clipped_cosines(
    text_of: np.ndarray, gram_of: np.ndarray, image_of: np.ndarray, rival: np.ndarray, text_count: int
) -> np.ndarray:
    """For one n-gram order, the clipped cosine of each reference's tf-idf vector with its candidate's."""
    reference_count = len(image_of)
    if not len(gram_of):
        return np.zeros(reference_count)
    gram_count = int(gram_of.max()) + 1
    keys, counts = np.unique(text_of * gram_count + gram_of, return_counts=True)
    text, gram = np.divmod(keys, gram_count)
    own = slice(np.searchsorted(text, reference_count))  # The references' entries come first.

    in_images, _ = np.unique(image_of[text[own]] * gram_count + gram[own], return_counts=True)
    frequency = np.bincount(in_images % gram_count, minlength=gram_count)
    weights = counts * (np.log(image_of[-1] + 1.0) - np.log(np.maximum(frequency, 1)))[gram]
    norms = np.sqrt(np.bincount(text, weights**2, text_count))

    wanted = rival[text[own]] * gram_count + gram[own]
    found = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    rival_weights = np.where(keys[found] == wanted, weights[found], 0)
    products = np.bincount(text[own], np.minimum(rival_weights, weights[own]) * weights[own], reference_count)
    scales = norms[:reference_count] * norms[rival]
    return np.divide(products, scales, out=np.zeros(reference_count), where=scales > 0)
