"""Numbers below a million in English words: the speller's training data and expected output."""

from collections.abc import Iterable

import numpy as np

BELOW_TWENTY = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"),
    "nineteen",
)
TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
WORDS = ("<end>", *BELOW_TWENTY, *TENS, "hundred", "thousand", "and")
END_TOKEN = 0
MAX_DIGITS = 6
MAX_WORDS = 12


def spell_number(number: int, is_british: bool = False) -> list[str]:
    """Return the words of `number`. British English inserts "and": "one hundred and five"."""
    for unit, word in (1000, "thousand"), (100, "hundred"):
        if number >= unit:
            count, remainder = divmod(number, unit)
            conjunction = ["and"] if is_british and 0 < remainder < 100 else []
            return [
                *spell_number(count, is_british),
                word,
                *conjunction,
                *(spell_number(remainder, is_british) if remainder else []),
            ]
    if number < 20:
        return [BELOW_TWENTY[number]]
    return [TENS[number // 10 - 2], *(spell_number(number % 10) if number % 10 else [])]


def decode_tokens(tokens: Iterable[int]) -> str:
    return " ".join(WORDS[token] for token in np.asarray(tokens) if token != END_TOKEN)


def make_batch(
    rng: np.random.Generator, batch_size: int, is_british: bool = False
) -> dict[str, np.ndarray]:
    """Return random numbers of every length, with many zero digits, and their word tokens."""
    digits = rng.integers(10, size=(batch_size, MAX_DIGITS)) * (
        rng.random((batch_size, MAX_DIGITS)) > 0.1
    )
    lengths = rng.choice([1, 2, 3, 4, 5, 6, 6, 6, 6], batch_size)
    numbers = digits @ 10 ** np.arange(MAX_DIGITS) % 10**lengths
    tokens = np.full((batch_size, MAX_WORDS), END_TOKEN, np.int32)
    for row, number in zip(tokens, numbers.tolist(), strict=True):
        words = spell_number(number, is_british)
        row[: len(words)] = [WORDS.index(word) for word in words]
    return {"numbers": numbers.astype(np.int32), "words": tokens}
