"""How far two texts begin alike."""

from collections.abc import Sequence

import numpy as np


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The number of tokens before the first that differs."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if len(differences) else length
