"""An independent reference for the random ops: Philox4x32-10 in Python's integers."""

import math

import torch


def words(seed, offset, subsequence):
    x = [n >> shift & 0xFFFFFFFF for n in (offset, subsequence) for shift in (0, 32)]
    for k in range(10):
        key = [(seed + k * 0x9E3779B9) % 2**32, ((seed >> 32) + k * 0xBB67AE85) % 2**32]
        first, second = divmod(x[0] * 0xD2511F53, 2**32), divmod(x[2] * 0xCD9E8D57, 2**32)
        x = [second[0] ^ x[1] ^ key[0], second[1], first[0] ^ x[3] ^ key[1], first[1]]
    return x


def fraction(i, seed, offset, dtype):
    if dtype == torch.float32:
        return (words(seed, offset, i // 4)[i % 4] + 0.5) / 2**32
    low, high = words(seed, offset, i // 2)[i % 2 * 2 :][:2]
    return ((low ^ high << 21) + 0.5) / 2**53


def gaussian(i, *state):
    radius = math.sqrt(-2 * math.log(fraction(i & ~1, *state)))
    return radius * (math.cos if i % 2 else math.sin)(math.tau * fraction(i | 1, *state))


def table(function, count, *state):
    return torch.tensor([function(i, *state) for i in range(count)], dtype=torch.float64)
