"""A real Dask scheduler and worker processes, on loopback."""

import os
import pickle
import shutil
import signal
import sys
import threading
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("distributed")

import psutil
from distributed import Client

import monitor
from benchmarks.cluster import LoopbackCluster
from monitor import open_checkpoint
from monitor.diff.cluster import Cluster, _code_digest, on_cluster
from monitor.diff.compare import ExecutionOptions, compare
from monitor.diff.pieces import PIECE, Method, Piece, Span
from monitor.diff.planning import run_piece
from monitor.diff.sketch import SketchSpec
from monitor.diff.tensor import Contiguous, InMemory
from monitor.errors import Changed, Corrupt, Missing, ServiceUnavailable, UserError
from monitor.evidence import Evidence
from tests.integration.readers.saves import WRITTEN, read
from tests.support.commands import ckptmon, ckptmon_json, free_port, wait_for
from tests.support.daemon import save, weights

HERE = Path("/proc/self/cwd")
"""One path that leads each process to its own folder, as a local disk does on each machine."""
FAILURES = "distributed.scheduler.allowed-failures"
needs_proc = pytest.mark.skipif(not HERE.exists(), reason="there is no /proc")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with closing(LoopbackCluster(tmp_path_factory.mktemp("cluster"))) as started:
        yield started.start(workers=2)


@pytest.fixture(scope="module")
def onlooker(cluster):
    with Client(cluster.address, set_as_default=False) as client:
        yield client


def pieces_of(path, count, length=8):
    """Each with a result of its own."""
    if not path.exists():
        np.arange(count * length, dtype=np.float32).tofile(path)
    source, method = Contiguous(str(path), 0, np.dtype(np.float32)), Method(0, compiled=False)
    return [Piece((Span("w", None, source, i * length, (i + 1) * length),), method) for i in range(count)]


def locally(pieces):
    return [run_piece(piece) for piece in pieces]


def on_workers(cluster, code):
    with Client(cluster.address, set_as_default=False) as client:
        client.run(exec, code, {})


def test_results_equal_the_local_ones(cluster, tmp_path):
    random = np.random.default_rng(0)
    old = {"large": random.standard_normal(PIECE + 5, np.float32), "count": np.arange(3), **weights(0)}
    new = {"large": old["large"] * np.float32(1.01), "count": np.arange(1, 4), **weights(1), "added": np.ones(2)}
    np.savez(tmp_path / "old.npz", **old)
    sides = [open_checkpoint(path).tensors for path in (tmp_path / "old.npz", save(tmp_path / "new.safetensors", new))]
    local = compare(*sides, fingerprint=True, sketch=SketchSpec())
    execution = pickle.loads(pickle.dumps(ExecutionOptions(executor=on_cluster(cluster.address))))
    remote = compare(*sides, execution=execution, fingerprint=True, sketch=SketchSpec())
    assert (remote.diffs, remote.fingerprint) == (local.diffs, local.fingerprint)
    assert pickle.dumps(remote.update) == pickle.dumps(local.update)


def test_a_whole_saves_evidence_equals_the_local_one(cluster, onlooker, tmp_path):
    def tasks():
        return onlooker.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)

    old, new = (WRITTEN / f"zero2/global_step{step}/mp_rank_00_model_states.pt" for step in (1, 2))
    large = [np.random.default_rng(seed).standard_normal((PIECE // 1000 + 9, 1000), np.float32) for seed in (0, 1)]
    large[1][-3:] = 0
    paths = [save(tmp_path / f"{step}.safetensors", {"embed.weight": large[step]}) for step in (0, 1)]
    for before, entry, pieces in ((old, new, 2), (*paths, 2)):  # weights and optimizer; the halves of one tensor
        count = tasks()
        results = [
            read(entry, before, ExecutionOptions(executor=where)) for where in (None, on_cluster(cluster.address))
        ]
        local, remote = (
            (Evidence(each.comparison.diffs, True, facts=each.facts).to_bytes(), each.update_sketches)
            for each in results
        )
        assert (remote, tasks() - count >= pieces) == (local, True)
    assert results[1].comparison.diffs.zero_rows[0] == 3


def test_the_daemon_stores_the_same_evidence(cluster, onlooker, daemons):
    stored, tasks = [], []
    for flags in ([], ["--scheduler", cluster.address]):
        daemon = daemons(flags=flags)
        daemon.paths = [WRITTEN / "zero2"]
        daemon.once()
        stored.append(daemon.sql("select data from ckptmon_evidence") + daemon.sql("select * from ckptmon_tensor_diff"))
        tasks.append(onlooker.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks))
    assert (stored[1], tasks[1] > tasks[0]) == (stored[0], True)
    assert daemon.sql("select step, optimizer_step from checkpoint_history order by step") == [(1, 1), (2, 2)]


def test_values_in_memory_stay_here(cluster, onlooker):
    pieces = [Piece((Span("w", None, InMemory(np.arange(4.0)), 0, 4),), Method(0, compiled=False))]
    before = onlooker.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
    assert list(Cluster(cluster.address)(pieces)) == locally(pieces)
    assert onlooker.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) == before


def test_the_command_prints_the_same(cluster, tmp_path):
    paths = [save(tmp_path / f"{step}.safetensors", weights(step)) for step in (1, 2)]
    without_scheme = cluster.address.removeprefix("tcp://")
    assert ckptmon_json("diff", *paths, "--scheduler", without_scheme, exits=1) == ckptmon_json("diff", *paths, exits=1)
    absent = f"tcp://127.0.0.1:{free_port()}"
    message = ckptmon("diff", *paths, "--scheduler", absent, exits=2).stderr
    assert f"{absent}: the scheduler cannot be reached (connection refused)" in message


def test_a_process_keeps_one_client_and_listens_nowhere(cluster, onlooker, tmp_path):
    def listening(pid):
        return {c.laddr for c in psutil.Process(pid).net_connections() if c.status == psutil.CONN_LISTEN}

    pieces, seen, before = pieces_of(tmp_path / "w", 2), [], listening(os.getpid())
    for _ in range(2):
        list(pickle.loads(pickle.dumps(Cluster(cluster.address)))(pieces))
        seen.append(onlooker.run_on_scheduler(lambda dask_scheduler: set(dask_scheduler.clients)))
    assert seen[1] <= seen[0]
    assert listening(os.getpid()) <= before
    assert {at.ip for process in (cluster.scheduler, *cluster.workers) for at in listening(process.pid)} == {
        "127.0.0.1"
    }


def test_the_scheduler_holds_few_tasks_however_many_pieces_there_are(cluster, onlooker, tmp_path):
    def held():
        return onlooker.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))

    distinct = pieces_of(tmp_path / "w", 1000)
    expected, results, counts = locally(distinct), Cluster(cluster.address)(distinct * 300), []
    for number in range(3000):
        assert next(results) == expected[number % 1000]
        counts += [held()] if number % 200 == 0 else []
    assert 0 < max(counts) <= 24
    results.close()
    wait_for(lambda: held() == 0, "abandoned tasks to go")


@needs_proc
def test_a_path_that_workers_cannot_see_or_see_otherwise(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pieces = pieces_of(HERE / "mine", 2, length=50_000)
    with pytest.raises(ServiceUnavailable, match=r"cannot open /proc/self/cwd/mine \(no such file.*same storage"):
        list(Cluster(cluster.address)(pieces))

    # The same size and time, and one value apart.
    theirs = np.fromfile("mine", np.float32)
    theirs[-1] = 0
    theirs.tofile(cluster.folder / "mine")
    shutil.copystat("mine", cluster.folder / "mine")
    with pytest.raises(ServiceUnavailable, match="sees a different file at /proc/self/cwd/mine"):
        list(Cluster(cluster.address)(pieces))


@pytest.mark.parametrize(("harm", "error"), [(Path.unlink, Missing), (lambda path: os.truncate(path, 9), Changed)])
def test_a_file_that_changes_here_too_is_the_files_fault(cluster, tmp_path, harm, error):
    results = Cluster(cluster.address)(pieces_of(tmp_path / "w", 2000))
    next(results)
    harm(tmp_path / "w")
    with pytest.raises(error):
        list(results)


def test_damage_that_a_worker_finds_is_the_files_fault(cluster, tmp_path):
    path = tmp_path / "w.npz"
    np.savez_compressed(path, w=np.random.default_rng(0).integers(0, 9, 1_000_000))
    content, middle = bytearray(path.read_bytes()), zipfile.ZipFile(path).infolist()[0].compress_size // 2
    content[middle : middle + 90_000] = b"\xff" * 90_000
    path.write_bytes(content)
    tensors = open_checkpoint(path).tensors
    with pytest.raises(Corrupt):
        compare({}, tensors, execution=ExecutionOptions(executor=Cluster(cluster.address)))


def test_a_scheduler_or_workers_that_hang(cluster, tmp_path):
    pieces = pieces_of(tmp_path / "w", 4)

    def while_stopped(processes, executor, message, times=1):
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        try:
            for _ in range(times):
                with pytest.raises(ServiceUnavailable, match=message):
                    list(executor(pieces))
        finally:
            for process in processes:
                process.send_signal(signal.SIGCONT)
        assert list(Cluster(cluster.address)(pieces)) == locally(pieces)

    assert list(Cluster(cluster.address)(pieces)) == locally(pieces)
    while_stopped(cluster.workers, Cluster(cluster.address, patience=1, stall=0), "no result for")
    threads = threading.active_count()
    while_stopped([cluster.scheduler], Cluster(cluster.address, patience=0.2), "cannot be reached", times=4)
    wait_for(lambda: threading.active_count() <= threads + 1, "the threads of failed clients to end", 10)


def test_a_worker_that_dies_loses_nothing(cluster, tmp_path):
    pieces = pieces_of(tmp_path / "w", 1500)
    results = Cluster(cluster.address)(pieces)
    first = next(results)
    doomed = cluster.workers.pop()
    doomed.kill()
    doomed.wait()
    assert [first, *results] == locally(pieces)


def test_the_daemon_waits_for_a_cluster_that_works_and_catches_up(daemon, tmp_path):
    with closing(LoopbackCluster(tmp_path / "cluster")) as late:
        daemon.flags = ["--scheduler", late.address]
        daemon.start()
        for step in (1, 2, 3):
            save(daemon.root / f"step-{step}.safetensors", weights(step))
        assert "cannot be reached" in daemon.wait(lambda: daemon.events("waiting"))[0]["reason"]
        daemon.wait(lambda: len(daemon.snapshots()) == 3, "snapshots to go on meanwhile")
        (daemon.root / "step-1.safetensors").unlink()
        assert (daemon.metric("backlog_checkpoints"), daemon.get("/healthz"), daemon.pairs()) == (3, "ok\n", [])
        late.start(workers=1)
        assert daemon.wait_recorded(3) == [(1, "ok"), (2, "ok"), (3, "ok")]
        assert (daemon.pairs(), daemon.findings()) == ([(None, 1), (1, 2), (2, 3)], [])
        daemon.stop()

        results = Cluster(late.address)(pieces_of(tmp_path / "w", 2000))
        next(results)
        late.scheduler.kill()
        with pytest.raises(ServiceUnavailable, match="cannot be reached"):
            list(results)


def test_no_workers_and_unfit_workers(tmp_path):
    pieces, code = pieces_of(tmp_path / "w", 2), tmp_path / "code"
    without = "import sys; sys.modules['monitor'] = None"
    with closing(LoopbackCluster(tmp_path / "cluster")) as odd:
        odd.start(workers=0, prelude=f"{without}; import dask; dask.config.set({{'{FAILURES}': 0}})")
        with pytest.raises(ServiceUnavailable, match="has no workers"):
            list(Cluster(odd.address, patience=1)(pieces))

        odd.add_workers(1, prelude=without)
        with pytest.raises(ServiceUnavailable, match=r"lacks this version of ckptmon.*pip install"):
            list(Cluster(odd.address)(pieces))

        shutil.copytree(Path(monitor.__file__).parent, code / "monitor")
        with (code / "monitor/diff/sums.py").open("a") as file:
            file.write("CHANGED = True\n")
        on_workers(odd, f"import sys; del sys.modules['monitor']; sys.path.insert(0, {str(code)!r})")
        with pytest.raises(ServiceUnavailable, match="another version of ckptmon"):
            list(Cluster(odd.address)(pieces))

        lacks_extra = "c.run_piece = lambda _: e.import_extra('absent', 'keras', 'w')"
        same_version = f"c._code_digest = lambda: {_code_digest()!r}"
        on_workers(odd, f"import monitor.diff.cluster as c, monitor.errors as e; {same_version}; {lacks_extra}")
        with pytest.raises(ServiceUnavailable, match=r"cannot read what can be read here.*`keras` extra"):
            list(Cluster(odd.address)(pieces))

        # A task that the scheduler gives up on, since it ends its workers, is run here.
        on_workers(odd, "import os, monitor.diff.cluster as c; c.run_piece = lambda _: os._exit(1)")
        assert list(Cluster(odd.address)(pieces[:1])) == locally(pieces[:1])
        assert odd.workers[0].wait(30) == 1


@pytest.mark.parametrize("address", ["", "127.0.0.1", "127.0.0.1:x", "http://127.0.0.1:8787", "inproc://a/1/1", "[::1"])
def test_a_bad_address_is_refused_at_once(address):
    with pytest.raises(UserError, match="give tcp://HOST:PORT") as raised:
        on_cluster(address)
    assert not isinstance(raised.value, ServiceUnavailable)


def test_a_missing_extra_gives_the_install_hint(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert on_cluster(None) is None
    with pytest.raises(UserError, match=r'pip install "\.\[dask\]"'):
        on_cluster("127.0.0.1:8786")
