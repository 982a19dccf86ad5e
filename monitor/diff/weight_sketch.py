"""A sketch of the weights themselves: 256 numbers whose distances estimate the L2 distances between saves.

Up to 256 evenly spaced elements of each chunk are scaled to stand for the whole chunk, and added with random signs
to the numbers. Sampling keeps the cost near zero. Sign and place follow from the tensor's bare name and the
element's index alone. Rules store these sketches, so nothing about that mapping may change.
"""

import hashlib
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


def sample_of(chunk: Array) -> Array:
    count = min(len(chunk), WEIGHT_SKETCH_SIZE)
    stride = (len(chunk) // count - 1) | 1  # odd, so that it does not stay in one column of a matrix
    return chunk[: stride * count : stride].copy()


def of_span(key: int, start: int, stop: int, samples: list[Array]) -> Array:
    """The sketch of a tensor's elements from `start` to `stop`, from the sample of each chunk."""
    starts = np.arange(start, stop, CHUNK)
    windows = (key + starts // CHUNK * _CHUNK_STEP) % _WINDOWS
    return _scattered(_widened(np.concatenate(samples)), windows, np.minimum(stop - starts, CHUNK))


def of_batch(keys: Array, values: Array, bounds: Array) -> Array:
    """The sketch of small tensors that lie one after another. Those with a key of -1 are left out."""
    chosen = keys >= 0
    starts, lengths = bounds[:-1][chosen], np.diff(bounds)[chosen]
    counts = np.minimum(lengths, WEIGHT_SKETCH_SIZE)
    if counts.sum() < len(values):
        strides = (lengths // counts - 1) | 1  # as in `sample_of`
        values = values[np.repeat(starts, counts) + _positions(counts) * np.repeat(strides, counts)]
    return _scattered(_widened(values), keys[chosen], lengths)


def _positions(counts: Array, firsts: Array | int = 0) -> Array:
    """For each count in turn, so many numbers in a row from its first."""
    positions: Array = np.arange(counts.sum()) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)
    return positions


def _scattered(samples: Array, windows: Array, lengths: Array) -> Array:
    """The sketch of chunks of these lengths, whose samples lie one after another. It overwrites them."""
    counts = np.minimum(lengths, WEIGHT_SKETCH_SIZE)
    positions = _positions(counts, windows)
    samples *= _signs()[positions]
    if lengths.max() > WEIGHT_SKETCH_SIZE:
        samples *= np.repeat(np.sqrt(lengths / counts), counts)
    return np.bincount(positions & (WEIGHT_SKETCH_SIZE - 1), samples, WEIGHT_SKETCH_SIZE)
