"""`doctor`: read the saves under a path once and judge them, in a history that is then thrown away."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field
from sqlalchemy import Connection

from monitor.config.loading import load
from monitor.config.settings import Folder, Settings
from monitor.diff.cluster import on_cluster
from monitor.diff.compare import ExecutionOptions, Progress
from monitor.errors import Changed, CheckpointError, Missing, NotWeights, UserError
from monitor.history import record, rounds
from monitor.history.classify import Diffed, Kind
from monitor.history.job import Failure, Job
from monitor.history.transaction import JobTransaction, Predecessors, find_predecessors
from monitor.history.verdict import Verdict, verdicts
from monitor.readers.pool import ReaderFailed, ReaderPool, patience
from monitor.readers.reading import Answer, DiffRequest, DiffResult, Target, answer_about, diff, diff_in_turn, following
from monitor.reports import findings, lookup
from monitor.reports.records import Finding, Stream
from monitor.saves import completeness
from monitor.saves.file_set import FileSet, stat_files
from monitor.saves.members import save_of
from monitor.saves.overlooked import overlooked, refusal_of
from monitor.saves.scan import Candidate, Scanner
from monitor.saves.streams import StreamPosition
from monitor.storage.files import open_for_writing
from monitor.storage.paths import in_bucket
from monitor.store import federations
from monitor.store.rows import Resolution, Status
from monitor.store.schema import scratch_history
from monitor.util.text import counted, printable

_SITE = "local"
_COMPILE_FROM = 2_000_000
_READ_AHEAD_BYTES = 16 << 20
"""Judging a larger save takes no time beside reading it, and a wrong guess would."""
_MOST_AHEAD = 8
_LOOK_AGAIN_SECONDS = 0.25
_Result = TypeVar("_Result")


@dataclass(frozen=True, slots=True)
class ResumeFrom:
    step: int | None
    path: str


@dataclass(frozen=True, slots=True)
class RunDiagnosis:
    stream: str
    client: str | None
    state: str
    """What its newest save is: `critical`, `warning`, `ok` or `finished`."""
    checkpoints: int
    """How many were read."""
    step: int | None
    findings: list[Finding]
    """Also those that passed later. The earliest comes first."""
    last_good: ResumeFrom | None
    not_checked: list[str]
    reason: str | None
    """Why the state is a warning, where none of its findings says so."""
    was_compared: Annotated[bool, Field(exclude=True)]

    @property
    def has_trouble(self) -> bool:
        return bool(self.reason) or any(each.is_trouble for each in self.findings)


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """What `monitor.doctor` returns, and the JSON of `ckptmon doctor`."""

    streams: list[RunDiagnosis]
    findings: list[Finding]
    not_checked: list[str]
    """Files that look like checkpoints and were compared with nothing, each with the cause."""


def doctor(
    path: str | PathLike[str], *, base: str | PathLike[str] | None = None, config: str | PathLike[str] | None = None
) -> Diagnosis:
    """Judge the runs under a folder, or one checkpoint, as `ckptmon doctor` does. It keeps no state.

    `base` is the model that the run was meant to start from, and `config` a configuration file. Raises UserError,
    also where no checkpoint could be read: nothing was looked at, so nothing is `ok`.
    """
    settings = load(Path(config) if config else None, {"base": base and fspath(base)}, [fspath(path)])
    with closing(ReaderPool()) as readers:
        return diagnose(settings, readers, lambda done, total: None)


def diagnose(settings: Settings, readers: ReaderPool, progress: Progress) -> Diagnosis:
    given = settings.watch[0]
    is_file = not given.path.is_dir()
    if is_file and not given.path.is_file():
        raise UserError(f"{given.path}: no such folder or file; name the folder that the checkpoints are in.")
    folder = given.model_copy(update={"path": given.path.parent}) if is_file else given
    with scratch_history() as connection:
        examination = _Examination(settings, folder, readers, connection)
        candidates = examination.one_file(given.path) if is_file else examination.scan()
        if not is_file and _is_one_step(given, candidates):  # its step and its run are told by the folder's name
            above = _Examination(settings, given.model_copy(update={"path": given.path.parent}), readers, connection)
            if placed := above.scan((given.path.name,)):
                examination, candidates = above, placed
        examination.take_all(candidates, progress)
        examination.judge_rounds()
        streams, not_checked = lookup.streams_at(connection, None), examination.not_checked()
        found = findings.listed(connection, [row.id for row in streams], closed_too=True)
        judged = verdicts(connection, [row.id for row in streams])
    if not streams:
        raise UserError(" ".join([f"{given.path}: no checkpoint was read; `ckptmon discover` says why.", *not_checked]))
    found, found_in = [each for each in found if each.resolution != Resolution.SUPERSEDED], defaultdict(list)
    for each in sorted(found, key=lambda each: each.checkpoint_id or 0):
        found_in[each.stream_id].append(each)
    runs = [_of_run(row, judged[row.id], found_in[row.id], row.name in examination.compared) for row in streams]
    if not (examination.compared or not_checked):
        cause = "no run has two checkpoints that could be read, so each was only checked on its own"
        not_checked = [f"Nothing was compared: {cause}. `ckptmon discover` shows how the files were grouped."]
    return Diagnosis(runs, found, not_checked)


def _is_one_step(folder: Folder, candidates: Sequence[Candidate]) -> bool:
    if not candidates or any(each.position.step is not None for each in candidates):
        return False
    with suppress(OSError):
        save = save_of(candidates[0].files, None, folder.follow_links)
        return save.owns_folder and save.folder == folder.path
    return False


def _of_run(stream: Stream, verdict: Verdict, found: list[Finding], was_compared: bool) -> RunDiagnosis:
    good = verdict.last_good
    return RunDiagnosis(
        stream=stream.name,
        client=stream.client,
        state=verdict.state,
        checkpoints=stream.tallies.get(Status.OK, 0),
        step=stream.latest.get("step"),
        findings=found,
        last_good=ResumeFrom(good.step, good.path) if good else None,
        not_checked=list(verdict.not_checked),
        reason=verdict.reason,
        was_compared=was_compared,
    )


@dataclass
class _Examination:
    settings: Settings
    folder: Folder
    readers: ReaderPool
    connection: Connection
    compared: set[str] = field(default_factory=set)
    """The streams in which a save was compared with another."""
    _reasons: list[str] = field(default_factory=list)
    _left_out: defaultdict[tuple[str, str], list[str]] = field(default_factory=lambda: defaultdict(list))
    """Paths by their stream and why they have no row."""
    _only_weights: set[str] = field(default_factory=set)
    """Folders that hold nothing else."""
    _ahead: Iterator[Answer] | None = None
    _thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "read ahead"))

    def __post_init__(self) -> None:
        settings, root = self.settings, self.folder.path
        self._name = self.folder.name or printable(root.name or str(root))
        self._scanner = Scanner(root, self._name, self.folder, settings.state_dir)
        self._options = self.folder.read_options()
        self._execution = ExecutionOptions(
            settings.threads, settings.read_rate, on_cluster(settings.scheduler), _COMPILE_FROM
        )

    def scan(self, below: tuple[str, ...] = ()) -> list[Candidate]:
        listings = list(self._scanner.walk(below))
        self._only_weights = {self._scanner.path_of(e.folder) for e in listings if not (e.skipped or e.subfolders)}
        self._reasons += map(str, overlooked(self.folder.path, listings, self._refusal))
        self._reasons += [
            f"{self._scanner.path_of(each.folder)}: it cannot be listed ({each.error.strerror})."
            for each in listings
            if each.error
        ]
        return self._at_rest([candidate for each in listings for candidate in each.candidates])

    def one_file(self, path: Path) -> list[Candidate]:
        """The save that a file belongs to or, whatever its name, the file alone."""
        beside = self._scanner.list_folder((), is_top=True).candidates
        if own := [each for each in beside if str(path) in each.files.file_paths()]:
            return self._at_rest(own[:1])
        files = FileSet(str(path), str(path.parent), path.name, stat_files(str(path.parent), [path.name]))
        position = StreamPosition(f"{self._name}/{printable(path.name)}", None, home=self._name)
        return self._at_rest([Candidate(files, position)])

    def _order(self, candidate: Candidate) -> tuple[object, ...]:
        """Originals come before their copies, and a global model before the clients that started from it."""
        place = candidate.position
        step = (place.step or 0) - (0 if place.client is None else self.folder.federation.base_offset)
        is_client = place.client is not None
        return place.alias_rank, place.federation or place.stream, place.epoch, step, is_client, candidate.order

    def take_all(self, candidates: Sequence[Candidate], progress: Progress) -> None:
        in_order, by_stream = sorted(candidates, key=self._order), defaultdict(list)
        for candidate in in_order:
            by_stream[candidate.position.stream].append(candidate)
        try:
            for done, candidate in enumerate(in_order):
                later = map(in_order.__getitem__, range(done + 1, len(in_order)))
                progress(done, len(in_order))
                own = by_stream[candidate.position.stream]
                is_last = candidate is own[-1] and not candidate.position.federation
                self._take(candidate, self._shortfall(own[-completeness.HABIT - 1 :]) if is_last else None, later)
        finally:
            self._thread.shutdown(wait=False)

    def _job(self, candidate: Candidate) -> Job:
        has_companions = candidate.files.folder not in self._only_weights
        return Job(self._name, candidate.files, candidate.position, time.time(), True, has_companions=has_companions)

    def _take(self, candidate: Candidate, stops_short: str | None, later: Iterable[Candidate]) -> None:
        job = replace(self._job(candidate), stops_short=stops_short)
        outcome = None
        while outcome is None:
            before = find_predecessors(self.connection, _SITE, job, self.folder)
            if (reading := self._read(request := self._request(job, before), before)) is None:
                return self._leave_out(candidate, "it is still being written")
            if isinstance(reading, Diffed) and not self._ahead:
                self._ahead = self._read_ahead(later, before, (request, reading.result))
            outcome = record.record(
                JobTransaction(self.connection, _SITE, self.folder, job, time.time()), reading, before
            )
        if isinstance(reading, Failure) and outcome.found.kind is Kind.IGNORED:
            self._leave_out(candidate, reading.reason)
        elif isinstance(reading, Diffed) and outcome.row:
            base = reading.result.facts.base
            if base and base.error:
                raise UserError(f"the base {base.location} cannot be read: {base.error}")
            self.compared |= {job.position.stream} if reading.base or base else set()
        return None

    def judge_rounds(self) -> None:
        connection, folder = self.connection, self.folder
        for local in federations.with_work(connection, _SITE):
            while (number := rounds.next_due(connection, local, folder, None, True, time.time())) is not None:
                rounds.judge(connection, local, folder, number, time.time())

    def not_checked(self) -> list[str]:
        reasons = list(self._reasons)
        for (_, why), paths in self._left_out.items():
            others = f" and {counted(len(paths) - 1, 'file')} like it" if len(paths) > 1 else ""
            reasons.append(f"{paths[0]}{others}: {why}.")
        return reasons

    def _at_rest(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        since = time.time() - self.folder.open_write_seconds
        recent = {each.files.folder for each in candidates if each.files.changed_at > since}
        writing = open_for_writing(recent) if recent and not in_bucket(self.folder.path) else set()
        for each in candidates:
            if writing.intersection(each.files.file_paths()):
                self._leave_out(each, "it is still being written")
        return [each for each in candidates if not writing.intersection(each.files.file_paths())]

    def _leave_out(self, candidate: Candidate, why: str) -> None:
        path = candidate.files.path.removeprefix(f"{self.folder.path}/")
        self._left_out[candidate.position.stream, why].append(path)

    def _request(self, job: Job, before: Predecessors) -> DiffRequest:
        folder, options = self.folder, self._options
        bases = tuple(
            Target(FileSet.from_json(row.files), options, None, row.fingerprint) for row in before.bases if row.files
        )
        new = Target(job.files, options)
        return record.request_for(job, folder, before, new, bases, self._execution, folder.quiet_seconds)

    def _call(self, task: Callable[[Any, Progress], _Result], request: object, size: int) -> Future[_Result]:
        """All reading is on one thread, or else a second reader would be started."""
        seconds = patience(self.settings.reader_timeout_seconds, size, self.settings.read_rate)
        return self._thread.submit(self.readers.call, task, request, seconds)

    def _read_ahead(self, later: Iterable[Candidate], before: Predecessors, last: Answer) -> Iterator[Answer]:
        """Have the small saves that follow read while the earlier ones are judged.

        The batches begin short, since all that is read after a wrong guess is lost.
        """
        own = takewhile(lambda each: before.stream and each.position.stream == before.stream.name, later)
        small = takewhile(lambda each: each.files.size <= _READ_AHEAD_BYTES and not each.position.federation, own)
        requests = (self._request(self._job(each), before) for each in small)

        def start(count: int, last: Answer) -> Future[list[Answer]] | None:
            if not (batch := list(islice(requests, min(count, _MOST_AHEAD)))):
                return None
            return self._call(diff_in_turn, [following(batch[0], *last), *batch[1:]], _READ_AHEAD_BYTES)

        def answers(batch: Future[list[Answer]] | None) -> Iterator[Answer]:
            with suppress(ReaderFailed):  # it comes again with the save that caused it
                while batch and (found := batch.result()):
                    batch = start(2 * len(found), found[-1])
                    yield from found

        return answers(start(1, last))

    def _answer(self, request: DiffRequest) -> DiffResult:
        """What was read ahead is used only if the history asks for exactly the same."""
        if self._ahead and (answer := next(self._ahead, None)) and answer[0] == request:
            return answer[1]
        self._ahead = None
        return self._call(diff, request, request.new.files.size).result()

    def _read(self, request: DiffRequest, before: Predecessors) -> Diffed | Failure | None:
        """None for a save that changes under us. One that seems unfinished is looked at until it has rested."""
        folder, files = self.folder, request.new.files
        deadline = time.monotonic() + folder.quiet_seconds + _LOOK_AGAIN_SECONDS
        while True:
            try:
                result = self._answer(request)
            except (Changed, Missing):
                return None
            except ReaderFailed as error:
                return Failure(Status.UNREADABLE, f"its reader {error}")
            except CheckpointError as error:
                may_be_unfinished = (
                    error.status == Status.CORRUPT and time.time() - files.changed_at < folder.quiet_seconds
                )
                if not may_be_unfinished or time.monotonic() > deadline:
                    return Failure.of(error, unsure=isinstance(error, NotWeights))
            else:
                if not result.is_pending or time.monotonic() > deadline:
                    return Diffed.of(result, before.bases)
            time.sleep(_LOOK_AGAIN_SECONDS)

    def _refusal(self, path: Path) -> CheckpointError | None:
        try:
            refusal: CheckpointError | None = self._ask(refusal_of, path)
        except ReaderFailed as error:
            return CheckpointError(path, f"its reader {error}", "leave it out with `exclude`")
        return refusal

    def _ask(self, question: Callable[[Path], Any], path: Path) -> Any:
        return self.readers.call(answer_about, (question, path), self.settings.reader_timeout_seconds)

    def _shortfall(self, candidates: Sequence[Candidate]) -> str | None:
        """What the last of a stream's saves lacks, by the habit of those before it, once its files have rested."""
        folder = self.folder
        with suppress(OSError):
            for _ in range(2):
                *earlier, save = (save_of(each.files, each.position.step, folder.follow_links) for each in candidates)
                is_newest = all(each.files.modified_at <= candidates[-1].files.modified_at for each in candidates)
                lack = completeness.shortfall(save, earlier, is_newest)
                changed_at = max((member.stat.changed_ns for member in save.members), default=0) / 1e9
                if not lack or (pause := changed_at + folder.quiet_seconds - time.time()) <= 0:
                    return lack
                time.sleep(min(pause, folder.quiet_seconds))
        return None
