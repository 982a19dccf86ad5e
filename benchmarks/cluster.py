"""The cost of a piece on one local thread and on one Dask worker, and what that projects for 1 TB."""

import math
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
from distributed import Client

from monitor.diff.cluster import Cluster
from monitor.diff.pieces import LONGEST_PIECE, PIECE, Method, Piece, Span
from monitor.diff.planning import on_threads
from monitor.diff.tensor import Contiguous

_TINY_PIECES = 20_000
# Without an explicit host, Dask finds its own address through an outside one, and serves HTTP on every address.
_SERVE = """
import asyncio, sys
from distributed import Scheduler, Worker

async def serve(role, port):
    where = dict(host="127.0.0.1", dashboard=False, dashboard_address="127.0.0.1:0")
    if role == "scheduler":
        node = Scheduler(port=int(port), **where)
    else:
        node = Worker(f"tcp://127.0.0.1:{port}", nthreads=1, memory_limit=0, local_directory=".", **where)
    async with node:
        print("ready", flush=True)
        await node.finished()

asyncio.run(serve(*sys.argv[1:]))
"""


class LoopbackCluster:
    """A scheduler and one-thread workers, each a process that works in `folder`. `prelude` is code to run first."""

    def __init__(self, folder):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        folder.mkdir(exist_ok=True)
        self.folder, self.address = folder, f"tcp://127.0.0.1:{self.port}"
        self.scheduler, self.workers = None, []

    def start(self, workers, prelude=""):
        self.scheduler = self._spawn("scheduler", prelude)
        self.add_workers(workers, prelude)
        self._await(self.scheduler)
        return self

    def add_workers(self, count, prelude=""):
        new = [self._spawn("worker", prelude) for _ in range(count)]
        self.workers += new
        for process in new:
            self._await(process)

    def _spawn(self, role, prelude):
        with (self.folder / "dask.log").open("a") as log:
            command = [sys.executable, "-c", prelude + _SERVE, role, str(self.port)]
            environment = os.environ | {"OMP_NUM_THREADS": "1", "DASK_TEMPORARY_DIRECTORY": str(self.folder)}
            return subprocess.Popen(command, cwd=self.folder, env=environment, stdout=subprocess.PIPE, stderr=log)

    def _await(self, process):
        with process.stdout:
            assert process.stdout.readline() == b"ready\n", (self.folder / "dask.log").read_text()

    def close(self):
        for process in filter(None, (*self.workers, self.scheduler)):
            process.kill()
            process.wait()


def make_pieces(folder, count=4, repeats=16):
    """Two cached bfloat16 files, gone through several times, in the pieces of a large save."""
    random, dtype = np.random.default_rng(0), np.dtype(ml_dtypes.bfloat16)
    sources = []
    for name in ("old", "new"):
        np.tile(random.standard_normal(PIECE, np.float32).astype(dtype), count * LONGEST_PIECE // PIECE).tofile(
            folder / name
        )
        sources.append(Contiguous(str(folder / name), 0, dtype))
    spans = (Span("weight", *sources, at * LONGEST_PIECE, (at + 1) * LONGEST_PIECE) for at in range(count))
    return [Piece((span,), Method(1e-6, compiled=True)) for span in spans] * repeats


def timed(executor, pieces):
    """Seconds a piece in the best of three runs, and the results."""
    best = math.inf
    for _ in range(3):
        started = time.perf_counter()
        results = list(executor(pieces))
        best = min(best, time.perf_counter() - started)
    return best / len(pieces), results


def coordination(cluster, piece, count):
    """On pieces with next to no work: CPU seconds a piece here and on the scheduler, and the scheduler's growth."""
    span = piece.spans[0]
    pieces = [Piece((span._replace(start=0, stop=1),), piece.method) for _ in range(count)]
    processes = psutil.Process(), psutil.Process(cluster.scheduler.pid)
    before, memory = [sum(process.cpu_times()[:2]) for process in processes], []
    for number, _ in enumerate(Cluster(cluster.address)(pieces)):
        if number % 1000 == 0:
            memory.append(processes[1].memory_info().rss)
    spent = [(sum(process.cpu_times()[:2]) - start) / count for process, start in zip(processes, before, strict=True)]
    return *spent, max(memory) - memory[0]


def main():
    count = math.ceil(1e12 / 2 / LONGEST_PIECE)
    with tempfile.TemporaryDirectory() as scratch, closing(LoopbackCluster(Path(scratch))) as cluster:
        pieces = make_pieces(Path(scratch))
        local, expected = timed(lambda pieces: on_threads(pieces, 1), pieces)
        cluster.start(workers=1)
        remote, results = timed(Cluster(cluster.address), pieces)
        assert results == expected
        here, scheduler, growth = coordination(cluster, pieces[0], _TINY_PIECES)
        with Client(cluster.address, set_as_default=False) as client:
            tasks = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
    traffic = len(pickle.dumps(pieces[:16])) / 16 + len(pickle.dumps(results[:16])) / 16

    print(f"Measured, on pieces of {LONGEST_PIECE:,} bfloat16 values a side, from cached files:\n")
    print("| What | Figure |\n|---|---|")
    print(f"| A piece on one local thread | {local * 1e3:.2f} ms |")
    print(f"| A piece on one Dask worker thread | {remote * 1e3:.2f} ms ({remote / local:.2f} times) |")
    print(f"| CPU a piece in ckptmon; in the scheduler | {here * 1e3:.3f} ms; {scheduler * 1e3:.3f} ms |")
    print(f"| A piece and its result, pickled | {traffic:.0f} bytes, for {4 * LONGEST_PIECE >> 20} MiB read |")
    print(f"| Scheduler's growth over {_TINY_PIECES:,} pieces | {growth / 2**20:.0f} MiB, with {tasks} tasks left |")
    print(f"\nProjection, not measured: two bfloat16 checkpoints of 1 TB each are {count:,} pieces.\n")
    print("| Worker threads | Time | Storage must deliver | Limit |\n|---|---|---|---|")
    for threads in (1, 8, 32, 128):
        limits = {"workers": remote / threads, "ckptmon": here, "scheduler": scheduler}
        limit = max(limits, key=limits.get)
        seconds = count * limits[limit]
        print(f"| {threads} | {seconds:.0f} s | {2000 / seconds:.0f} GB/s | {limit} |")
    print("\nSlower storage sets the time instead: 2,000 s at 1 GB/s, 200 s at 10 GB/s.")


if __name__ == "__main__":
    main()
