"""Whether one matrix is another's transpose, in bounded memory, from sources that are only read in order."""

from collections.abc import Iterator

import numpy as np

from monitor.diff.exact import compare_exactly
from monitor.diff.tensor import CHUNK, Array, Tensor, chunks

BAND = 1 << 24
"""Elements of one matrix held at once. Each band costs a pass over the other matrix."""
MOST_BANDS = 17


def transposed_note(reference: Tensor, candidate: Tensor, threshold: float) -> str | None:
    """What to say if the two, which have as many elements, agree once one is transposed."""
    # A flat tensor is taken for the other's transpose, flattened.
    shape = reference.shape if len(reference.shape) != 1 else candidate.shape[::-1]
    if len(shape) != 2 or min(shape) < 2 or candidate.shape not in (shape[::-1], (candidate.numel,)):
        return None
    if any(tensor.undecodable or tensor.source is None for tensor in (reference, candidate)):
        return None
    rows, columns = max(shape), min(shape)
    tall, wide = (reference, candidate) if shape[0] == rows else (candidate, reference)
    done = 0
    for count, band in enumerate(_bands(tall, rows, columns), 1):
        if not _band_agrees(band, done, wide, rows, threshold):
            return None
        done += len(band)
        if count == MOST_BANDS and done < rows:
            return f"looks transposed (the first {done * columns:,} values were tried)"
    return "would pass transposed"


def _bands(tall: Tensor, rows: int, columns: int) -> Iterator[Array]:
    """Runs of whole rows. The first is short, since most matrices that fail are no transpose and fail at once."""
    stream, rest = chunks(tall), np.empty(0)
    size = min(CHUNK, BAND)
    while rows:
        height = min(rows, max(1, size // columns))
        rest = rest if len(rest) else next(stream)
        band, filled = np.empty(height * columns, rest.dtype), 0
        while filled < len(band):
            rest = rest if len(rest) else next(stream)
            taken = min(len(rest), len(band) - filled)
            band[filled : filled + taken] = rest[:taken]
            rest, filled = rest[taken:], filled + taken
        yield band.reshape(height, columns)
        rows, size = rows - height, BAND


def _band_agrees(band: Array, first_row: int, wide: Tensor, width: int, threshold: float) -> bool:
    """Each column of the band against the stretch of the wide matrix's row that it should equal."""
    start = 0
    for chunk in chunks(wide):
        stop = start + len(chunk)
        expected, found = [], []
        for row in range(start // width, (stop - 1) // width + 1):
            origin = row * width + first_row
            low, high = max(origin, start), min(origin + len(band), stop)
            if low < high:
                expected.append(band[low - origin : high - origin, row])
                found.append(chunk[low - start : high - start])
        if found:
            sums = compare_exactly(np.concatenate(expected), np.concatenate(found), threshold)
            if sums.nonfinite_changes or sums.max_abs >= threshold:
                return False
        start = stop
    return True
