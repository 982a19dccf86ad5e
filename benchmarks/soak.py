"""20,000 checkpoints through one live daemon, from 40 trainers that each keep their last three."""

import shutil
import time

from benchmarks.common import MIB, report
from benchmarks.daemon import family, fresh, wait_rows
from tests.support.daemon import save, weights

STREAMS, STEPS = 40, 500

if __name__ == "__main__":
    with fresh() as daemon:
        daemon.start()
        for step in range(1, STEPS + 1):
            for stream in range(STREAMS):
                save(daemon.root / f"run{stream}/checkpoint-{step}/model.safetensors", weights(step, 1000, seed=stream))
                shutil.rmtree(daemon.root / f"run{stream}/checkpoint-{step - 3}", ignore_errors=True)
            wait_rows(daemon, (step - 1) * STREAMS, every=0.02)
            if step % 50 == 0:
                wait_rows(daemon, step * STREAMS)
                daemon.get()
                memory = sum(process.memory_info().rss for process in family(daemon)) / MIB
                descriptors = sum(process.num_fds() for process in family(daemon))
                report(f"after {step * STREAMS:,}", f"{memory:.0f} MiB, {descriptors} descriptors")
        report("statuses", daemon.sql("select status, count(*) from checkpoint_history group by 1"))
        waiting, started = "select count(*) from ckptmon_follow_up", time.monotonic()
        report("waiting looks for training state; snapshots", f"{daemon.sql(waiting)[0][0]}; {len(daemon.snapshots())}")
        daemon.wait(lambda: daemon.sql(waiting) == [(0,)], "the follow-ups", timeout=3600)
        report("until none waits", f"{time.monotonic() - started:.0f} s")
        report("findings; snapshots", f"{len(daemon.findings())}; {len(daemon.snapshots())}")
