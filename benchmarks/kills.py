"""The kill test at full length: `python -m benchmarks.kills [KILLS]`."""

import sys

from benchmarks.common import report
from benchmarks.daemon import fresh
from tests.support import kills

if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 300
    with fresh() as calm, fresh() as killed:
        saves = count // 2
        same = kills.run(killed, saves, count, seed=1) == kills.run(calm, saves)
        tidy = kills.snapshot_files(killed) == kills.snapshot_files(calm)
        report(
            f"{count} kills over {saves * kills.FILES_PER_SAVE:,} checkpoints",
            f"same history: {same}; same snapshots: {tidy}",
        )
        sys.exit(not (same and tidy))
