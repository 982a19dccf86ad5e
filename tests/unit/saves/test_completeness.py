"""When a checkpoint's files can be taken to be whole."""

import pytest

from monitor.daemon.enqueuer import HeldJobs
from monitor.history.job import Job
from monitor.saves import completeness
from monitor.saves.completeness import KnownFiles, is_half_replaced
from monitor.saves.file_set import FileSet, FileStat
from monitor.saves.members import find_save
from monitor.saves.scan import Candidate
from monitor.saves.streams import StreamPosition
from monitor.saves.tracker import FileTracker
from monitor.storage.events import FileActivity
from monitor.storage.files import hole_bytes

INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("index", "shards", "taken_at", "expected"),
    [
        # Each file is (modified, changed), in seconds.
        ((12, 12), [(10, 10), (11, 11)], None, False),
        ((12, 12), [(20, 20), (11, 11)], 12, True),  # a second save is under way
        ((12, 12), [(20, 20), (11, 11)], None, True),
        ((22, 22), [(20, 20), (21, 21)], 12, False),
        ((12, 12), [(1, 20), (11, 11)], 12, True),  # rsync brings an older model
        ((3, 20), [(1, 21), (11, 11)], 12, True),  # and its index first
        ((3, 22), [(1, 20), (2, 21)], 12, False),
        ((22, 22), [(20, 20), (11, 11)], 12, False),  # a frozen shard was not written again
        (None, [(20, 20), (11, 11)], 12, True),  # one rank of two
        (None, [(20, 20), (21, 21)], 12, False),
    ],
)
def test_half_replaced(index, shards, taken_at, expected):
    times = {f"shard-{number}": each for number, each in enumerate(shards)} | ({INDEX: index} if index else {})
    stats = tuple(FileStat(name, 8, modified * 10**9, changed * 10**9) for name, (modified, changed) in times.items())
    assert is_half_replaced(FileSet("m", "m", INDEX, stats), taken_at) == expected


@pytest.mark.parametrize(("history", "still_waits"), [({"m": KnownFiles("earlier", 5)}, True), ({}, False)])
def test_shards_within_a_second_of_their_index_wait_for_the_history(history, still_waits):
    times = {"shard-0": 12_500_000_000, "shard-1": 11_000_000_000, INDEX: 12_000_000_000}
    files = FileSet("m", "m", INDEX, tuple(FileStat(name, 8, at, at) for name, at in times.items()))
    tracker = FileTracker()
    (waiting,) = tracker.observe([Candidate(files, StreamPosition("m", None))], True, 0, 13)
    assert waiting.half_replaced
    tracker.know(history, {}, forget_others=False)
    assert waiting.half_replaced == still_waits


@pytest.mark.parametrize(("written", "holes"), [((0, 1, 2), 0), ((0, 2), 1), ((0,), 2), ((), 3)])
def test_hole_bytes(tmp_path, written, holes):
    block = 1 << 20
    with (tmp_path / "file").open("wb") as file:
        file.truncate(3 * block)
        for number in written:
            file.seek(number * block)
            file.write(b"x" * block)
    assert hole_bytes(str(tmp_path / "file")) == holes * block


def job(path, holes, stream="run"):
    return Job("w", FileSet(path, "", "", ()), StreamPosition(stream), 0, hole_bytes=holes)


@pytest.mark.parametrize(
    ("later", "changing", "fate"),
    [
        (job("step-2", 100), (), "whole"),
        (job("step-2", 100), ("step-1",), "held"),
        (job("step-2", 100, stream="other"), (), "held"),
        (job("step-1", 0), (), "discarded"),
        (job("step-1", 100), (), "whole"),  # a new version, with the same zeros
    ],
)
def test_what_a_later_checkpoint_shows_of_one_with_holes(later, changing, fate):
    discarded, first = [], job("step-1", 100)
    held = HeldJobs(discarded.append)
    held.hold(first, until=30)
    fates = {"whole": held.settled_by(later, changing), "discarded": discarded, "held": held.due(30, ())}
    assert {name: jobs for name, jobs in fates.items() if jobs} == {fate: [first]}


WEIGHTS, PLAIN = "model.safetensors", "model.safetensors optimizer.pt"
TRAINER = "model.safetensors training_args.bin optimizer.pt scheduler.pt trainer_state.json"
TIMES = completeness.RestTimes(quiet=2, incomplete=30, open_write=600)


@pytest.mark.parametrize(
    ("run", "waits", "says"),
    [
        ([WEIGHTS] * 3, False, None),
        ([TRAINER] * 3, False, None),
        ([TRAINER, f"{WEIGHTS} training_args.bin optimizer.pt"], True, "trainer_state.json"),
        ([TRAINER, TRAINER, WEIGHTS], True, "optimizer state and scheduler state"),
        ([TRAINER, TRAINER, f"{WEIGHTS} training_args.bin trainer_state.json"], False, None),  # save_only_model
        ([f"{WEIGHTS} training_args.bin"], True, None),  # as it is often published
        ([f"{TRAINER} checkpoint-is-incomplete.txt"], True, "checkpoint-is-incomplete.txt"),
        ([PLAIN, PLAIN, WEIGHTS], True, "optimizer state"),
        ([WEIGHTS, PLAIN, WEIGHTS], False, None),  # the optimizer goes with every other save
    ],
)
def test_the_files_that_follow_the_weights(tmp_path, run, waits, says):
    for step, names in enumerate(run):
        (tmp_path / f"checkpoint-{step}").mkdir()
        for name in names.split():
            (tmp_path / f"checkpoint-{step}" / name).write_text("content")
    *earlier, save = (find_save(tmp_path / f"checkpoint-{step}" / WEIGHTS) for step in range(len(run)))
    assert (completeness.rest_needed_by_save(save, earlier, False, TIMES) >= 30) == waits
    found = completeness.shortfall(save, earlier)
    assert says in found if says else found is None


@pytest.mark.parametrize(
    ("entry", "is_overtaken", "rest"), [(".metadata", False, 600), (".metadata", True, 30), (INDEX, False, 30)]
)
def test_an_asynchronous_save_is_given_time_for_its_metadata(entry, is_overtaken, rest):
    files = FileSet("m", "m", entry, (FileStat("__0_0.distcp", 8, 0, 0),))
    waiting = completeness.Waiting(
        Candidate(files, StreamPosition("m", 1)), 0, 0, incomplete=True, is_overtaken=is_overtaken
    )
    assert completeness.rest_needed(waiting, [None], TIMES) == rest


@pytest.mark.parametrize(
    ("sizes", "step", "rest"),
    [([8], 1, 0.1), ([500e6], 1, 0.05), ([2e9], 1, 0.01), ([2e9], None, 0.1), ([2e9, 2e9], 1, 0.3)],
)
def test_the_reading_of_a_numbered_file_counts_toward_its_rest(sizes, step, rest):
    files = FileSet("m", "m", "0", tuple(FileStat(str(at), int(size), 0, 0) for at, size in enumerate(sizes)))
    waiting = completeness.Waiting(Candidate(files, StreamPosition("m", step)), 0, 0)
    assert completeness.rest_needed(waiting, [FileActivity(0, saves=1)] * len(sizes), TIMES) == pytest.approx(rest)
