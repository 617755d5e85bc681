"""Reads SPIR-V modules."""

import numpy as np


def declares_float64(module):
    words, capability, float64 = np.frombuffer(module, "<u4")[5:], 2 << 16 | 17, 10
    count = np.argmax(words[::2] != capability)  # the capabilities follow the header
    assert count
    return float64 in words[1 : 2 * count : 2]
