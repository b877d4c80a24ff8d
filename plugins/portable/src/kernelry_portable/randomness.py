"""The counter-based generator inside kernels: Threefry-2x32 with 20 rounds (Salmon et al., 2011).

It needs only 32-bit sums, shifts and xors, so every driver gives the same bits.
"""

from kernelry_portable.language.ir import UINT32
from kernelry_portable.language.memory import Input
from kernelry_portable.language.values import Operand, Value, value

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA


def _word(number: Operand) -> Value:
    return number.bitcast(UINT32) if isinstance(number, Value) else value(number, UINT32)


def random_words(key: Input, counter: Operand, counter_high: Operand = 0) -> tuple[Value, Value]:
    """Return two random uint32 for the first two elements of `key` and a 64-bit counter."""
    keys = [_word(key[0]), _word(key[1])]
    keys.append(keys[0] ^ keys[1] ^ _KEY_PARITY)
    first, second = _word(counter) + keys[0], _word(counter_high) + keys[1]
    for stage in range(1, 6):
        for bits in _ROTATIONS[(stage - 1) % 2]:
            first = first + second
            second = first ^ ((second << bits) | (second >> (32 - bits)))
        first, second = first + keys[stage % 3], second + keys[(stage + 1) % 3] + stage
    return first, second


def random_bits(key: Input, counter: Operand) -> Value:
    """Return a random uint32 for each counter, from a key that `kr.random.Generator.key` made.

    Element `i` of `RandomUniform` with that key is `(random_bits(key, i) >> 8) * 2**-24`.
    """
    return random_words(key, counter)[0]
