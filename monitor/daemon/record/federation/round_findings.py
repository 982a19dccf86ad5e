"""Open and close findings as a round's verdict says."""

from dataclasses import dataclass, replace

from sqlalchemy import Connection

from monitor.config.settings import Folder
from monitor.daemon.record.federation.stored_round import StoredRound
from monitor.daemon.record.findings import FindingLocation, raise_findings
from monitor.rules.federation.verdict import STRUCTURE, RoundFinding, Verdict
from monitor.rules.problem import Problem
from monitor.store import federations, findings, sites, streams
from monitor.store.federation_rows import UpdateRow
from monitor.store.rows import FindingRow, StreamRow
from monitor.store.states import Resolution


@dataclass(frozen=True, slots=True)
class RoundFindings:
    connection: Connection
    local: StreamRow
    """One of the federation's streams at this site."""
    folder: Folder
    stored: StoredRound
    now: float

    def report(self, verdict: Verdict) -> list[tuple[str, FindingRow]]:
        """Returns the new findings with their streams' names."""
        known, number = (
            federations.holding_findings(self.connection, self.stored.federation_id),
            self.stored.given.number,
        )
        passed = [
            row.id
            for client, rows in known.items()
            for row in rows
            # A late file says nothing of the rounds after its own.
            if (client, row.rule) in verdict.clean and (row.step or 0) <= number
            if not self._was_found_in_file(client, row.rule)
        ]
        findings.close(self.connection, passed, Resolution.PASSED, self.now)
        raised = []
        for finding in verdict.findings:
            mine = known.get(finding.client, ())
            if all(row.rule != finding.rule for row in mine) and not self._was_found_in_file(
                finding.client, finding.rule
            ):
                raised += self._raise(finding)
            elif finding.client not in self.stored.clients:
                self.stream_of(finding.client)  # keeps an absent client's finding from closing as finished
        return raised

    def _was_found_in_file(self, client: str | None, rule: str) -> bool:
        """Recording the client's file has reported this already, and closes it again."""
        row = None if client is None else self.stored.clients.get(client)
        return rule == STRUCTURE and row is not None and rule in row.flag_list

    def _raise(self, finding: RoundFinding) -> list[tuple[str, FindingRow]]:
        number, row, stream = self.stored.given.number, self._row_of(finding.client), self.stream_of(finding.client)
        where = f"Round {number}" if finding.client is None else f"Client {finding.client}, round {number}"
        message, before = f"{where}: {finding.message}.", self._model_before(finding)
        if row and row.left_out is not None:
            message += " The aggregator left this update out."
        elif before:
            message += f" The last global model from before it is round {before.round}."
        checkpoint_id, before_id = (each.checkpoint_id if each else None for each in (row, before))
        at = FindingLocation(stream.id, checkpoint_id, number, self._occurred_at, before_id)
        problem = Problem(finding.rule, message, tensors=finding.layers)
        return [
            (stream.name, new)
            for new in raise_findings(self.connection, at, [problem], [], self.folder.rules, self.now)
        ]

    def _model_before(self, finding: RoundFinding) -> UpdateRow | None:
        if finding.first_round is None:
            return None
        number = finding.first_round - self.stored.given.base_offset
        return federations.global_step(self.connection, self.stored.federation_id, number)

    def _row_of(self, client: str | None) -> UpdateRow | None:
        return self.stored.step if client is None else self.stored.clients.get(client)

    @property
    def _occurred_at(self) -> float:
        return max(row.occurred_at for row in self.stored.clients.values())

    def stream_of(self, client: str | None) -> StreamRow:
        """Where a finding goes. That of an absent client stays at this site, since its own may be what is down."""
        if row := self._row_of(client):
            return streams.by_id(self.connection, row.stream_id)
        local = self.local
        name = f"{local.home}/global" if client is None else f"{local.home}/clients/{client}"
        if local.site == sites.SERVER:  # there the client's own site is to learn of it
            own = sites.stream_of_client(self.connection, self.stored.federation_id, client)
        else:
            own = None
        new = own or StreamRow(
            local.site, name, local.folder, local.home, local.alias_rank, local.federation_id, client
        )
        stream = streams.create(self.connection, new)
        # It has no new file to keep it from counting as finished, so the round does that.
        silence = self.folder.finished_after_hours * 3600
        quiet_at = max(self._occurred_at + silence, stream.quiet_at or 0)
        streams.save(self.connection, replace(stream, quiet_at=quiet_at, shown_until=max(quiet_at, self.now + silence)))
        return stream
