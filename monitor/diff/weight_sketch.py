"""A sketch of the weights themselves: 256 numbers whose distances estimate the L2 distances between saves.

Up to 256 evenly spaced elements of each chunk are scaled to stand for the whole chunk, and added with random signs
to the numbers. Sampling keeps the cost near zero. Sign and place follow from the tensor's bare name and the
element's index alone. Rules store these sketches, so nothing about that mapping may change.
"""

import hashlib
import math
from collections.abc import Iterable
from functools import cache

import numpy as np
from xxhash import xxh3_64_intdigest

from monitor.diff.tensor import CHUNK, Array

WEIGHT_SKETCH_SIZE = 256

_WINDOWS = 1 << 17  # a chunk takes its signs from one of so many offsets into the table
_CHUNK_STEP = 40_503  # odd, so that the chunks of a tensor go through all the offsets
_LARGEST = 1e150  # larger values could overflow a distance, and count as 0 like NaN and infinity


def sketch_keys(bare_names: Iterable[str]) -> Array:
    """For each tensor, the offset of its first chunk's signs."""
    hashes = (xxh3_64_intdigest(name.encode(errors="surrogatepass")) % _WINDOWS for name in bare_names)
    return np.fromiter(hashes, np.int32)


@cache
def _signs() -> Array:
    """The second half negates the first, so that chunks which share places cancel rather than add up."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"ckptmon weights").digest(_WINDOWS // 16), np.uint8))
    half = 1 - 2 * bits.view(np.int8)
    return np.concatenate([half, -half, half[:WEIGHT_SKETCH_SIZE]])


def _widened(sample: Array) -> Array:
    values = sample.astype(np.float64)
    values[~(np.abs(values) < _LARGEST)] = 0
    return values


def add_chunk(sketch: Array, key: int, start: int, values: Array) -> None:
    """Add a tensor's chunk that begins at its element `start`."""
    count = min(len(values), WEIGHT_SKETCH_SIZE)
    stride = (len(values) // count - 1) | 1  # odd, so that it does not stay in one column of a matrix
    window = (key + start // CHUNK * _CHUNK_STEP) % _WINDOWS
    sample = _widened(values[: stride * count : stride])
    sample *= _signs()[window : window + count] * math.sqrt(len(values) / count)
    first = window % WEIGHT_SKETCH_SIZE
    before_wrap = min(count, WEIGHT_SKETCH_SIZE - first)
    sketch[first : first + before_wrap] += sample[:before_wrap]
    sketch[: count - before_wrap] += sample[before_wrap:]


def of_batch(keys: Array, values: Array, bounds: Array) -> Array:
    """What `add_chunk` adds for small tensors that lie one after another. Those with a key of -1 are left out."""
    chosen = keys >= 0
    starts, lengths = bounds[:-1][chosen], np.diff(bounds)[chosen]
    counts = np.minimum(lengths, WEIGHT_SKETCH_SIZE)
    firsts = np.cumsum(counts) - counts
    position = np.arange(counts.sum())
    if len(position) == len(values):
        sample = _widened(values)
    else:
        strides = (lengths // counts - 1) | 1
        sample = _widened(values[np.repeat(starts - firsts * strides, counts) + position * np.repeat(strides, counts)])
        sample *= np.repeat(np.sqrt(lengths / counts), counts)
    position += np.repeat(keys[chosen] - firsts, counts)
    sample *= _signs()[position]
    position &= WEIGHT_SKETCH_SIZE - 1
    return np.bincount(position, sample, WEIGHT_SKETCH_SIZE)
