"""Damage for any file format, the same on every run."""

import random
import re

_SCALAR = re.compile(rb'"(?:[^"\\\n]|\\.)*":?|-?\d[\d.e+-]*|true|false|null')
_INNERMOST = re.compile(rb"\[[^\[\]{}]*\]|\{[^{}]*\}")
_ODD_VALUES = [
    *b'null true 0 -1 1.5 1e308 1e999 NaN "" [] {} [[]] [null] {"a":{}} 18446744073709551616'.split(),
    *(rb'"\ud800"', rb'"a\u0000\n\u001b[2J"', b'"../x"', b'"a::b"', '"\u6838"'.encode()),
    b"9" * 400,
    b"[" * 90 + b"]" * 90,
    b"[" * 900 + b"]" * 900,
]


def mutate(data, rng):
    """One fault of a disk, of a transfer, of a writer that was killed, or of somebody's edit."""
    at, length = rng.randrange(len(data) + 1), rng.choice([1, 2, 4, 8, 64])
    before, here, after = data[:at], data[at : at + length], data[at + length :]
    if data.startswith((b"[", b"{")) and rng.random() < 0.7 and (values := _json_values(data)):
        value = rng.choice(values)
        return data[: value.start()] + rng.choice(_ODD_VALUES) + data[value.end() :]
    flipped = bytes([here[0] ^ 1 << rng.randrange(8)]) + here[1:] if here else b""
    in_place = [flipped, flipped, flipped, bytes(len(here)), b"\xff" * len(here), rng.randbytes(len(here))]
    # Most faults keep the length, since a binary format notices any other at once.
    return rng.choice([before + each + after for each in [*in_place, b"", here * 2]] + [before])


def _json_values(data):
    return [each for each in _SCALAR.finditer(data) if each[0][-1:] != b":"] + list(_INNERMOST.finditer(data))


def mutations(samples, count, seed=0):
    """`count` damaged copies of the samples, each with up to three faults."""
    rng = random.Random(seed)
    for number in range(count):
        data = samples[number % len(samples)]
        for _ in range(rng.choice([1, 1, 2, 3])):
            data = mutate(data, rng)
        yield data


def check_mutations(samples, check, count, seed=0):
    """`check(data)` must pass for each sound sample, and for `count` damaged ones."""
    for data in [*samples, *mutations(samples, count, seed)]:
        try:
            check(data)
        except Exception as error:
            raise AssertionError(f"{error!r}, with the input {data[:2000]!r}") from error
