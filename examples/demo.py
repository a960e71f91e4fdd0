"""Runs a GRU that TensorFlow trained to spell numbers, without TensorFlow.

Usage: demo.py [NUMBER ...]
"""

import pathlib
import random
import sys
import time

import english

import graphlax

speller = graphlax.load(pathlib.Path(__file__).with_name("speller"))


def spell_number(number: int) -> str:
    return english.decode_tokens(speller(number=number)["words"])


print("A recurrent network from a TensorFlow SavedModel spells numbers, one word per step:\n")
for number in map(int, sys.argv[1:] or [7, 42, 1984, 90210, 314159, 600013, 1000000]):
    try:
        print(f"{number:>11,}  {spell_number(number)}")
    except graphlax.InvalidArgumentError as error:
        print(f"{number:>11,}  (rejected by the model: {error.message.partition(' [Cond')[0]})")

numbers = random.Random(0).sample(range(10**english.MAX_DIGITS), 1000)
start = time.perf_counter()
predictions = [spell_number(number) for number in numbers]
seconds = time.perf_counter() - start
correct_count = sum(
    x.split() == english.spell_number(n) for x, n in zip(predictions, numbers, strict=True)
)
print(f"\nCorrect: {correct_count:,} of {len(numbers):,} random numbers, in {seconds:.2f} s.")
print(f"TensorFlow was {'imported' if 'tensorflow' in sys.modules else 'never imported'}.")
print(f"\nHow graphlax compiled the model:\n\n{speller.explain(number=42)}")
