"""Many checkpoints, many clients."""

import time
from statistics import median

import numpy as np

from benchmarks.common import report, seconds
from benchmarks.daemon import family, fresh
from tests.support.daemon import save, weights

_IDLE_SECONDS = 30
_AT_REST = 2.5  # files this old are taken without waiting


def spread(values, digits):
    low, middle, high = (f"{pick(values):.{digits}f}" for pick in (min, median, max))
    return f"{middle} ({low} to {high})"


def backfill_and_idle(count):
    """Checkpoints a second, start-up included; then the per cent of a core, and the milliseconds of a scrape."""
    with fresh() as daemon:
        for index in range(count):
            stream, step = divmod(index, count // 40)
            save(daemon.root / f"run{stream}/step-{step}.safetensors", weights(step, 1000, seed=stream))
        time.sleep(_AT_REST)
        took = seconds(lambda: daemon.once(timeout=3600))
        assert daemon.sql("select count(*) from diff_history") == [(count,)]

        def spent():
            return sum(sum(process.cpu_times()[:2]) for process in family(daemon))

        daemon.start()
        time.sleep(3)
        before = spent()
        time.sleep(_IDLE_SECONDS)
        share = (spent() - before) / _IDLE_SECONDS
        scrape = median(seconds(daemon.get) for _ in range(9))
        return count / took, share * 100, scrape * 1000


def one_round(clients):
    with fresh() as daemon:
        random = np.random.default_rng(0)
        start = random.standard_normal(1 << 18, np.float32)
        for number in (0, 1):
            save(daemon.root / f"global/round-{number}.safetensors", {"w": start + np.float32(0.01 * number)})
        for client in range(clients):
            update = np.float32(0.01) * random.standard_normal(len(start), np.float32)
            save(daemon.root / f"clients/{client}/round-1.safetensors", {"w": start + update})
        time.sleep(_AT_REST)
        took = seconds(daemon.once)
        assert daemon.sql("select clients from round_history") == [(clients,)]
        report(f"a round of {clients:,} clients of 1 MiB", f"{took:.1f} s, start-up included")


if __name__ == "__main__":
    # These are not ratios, and a shared machine's speed drifts, so they come with their range.
    for count, repeats in ((2000, 5), (20_000, 1)):
        rates, shares, scrapes = zip(*(backfill_and_idle(count) for _ in range(repeats)), strict=True)
        report(f"backfill of {count:,} in 40 streams", f"{spread(rates, 0)} a second, start-up included")
        report(f"idle with {count:,} known", f"{spread(shares, 1)}% of a core; a scrape in {spread(scrapes, 0)} ms")
    one_round(100)
    one_round(1000)
