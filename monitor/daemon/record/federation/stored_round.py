"""Load what the judge needs for a round from the database, and save its memory."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from sqlalchemy import Connection

from monitor.diff.sketch import Update
from monitor.rules.federation.memory import ClientMemory, FederationMemory, Memory
from monitor.rules.federation.profile import UpdateProfile
from monitor.rules.federation.verdict import RoundInput
from monitor.store import federations
from monitor.store.federation_rows import UpdateRow, UpdateState


@dataclass(frozen=True, slots=True)
class StoredRound:
    federation_id: int
    clients: Mapping[str, UpdateRow]
    step: UpdateRow | None
    """Of the global model that was made of these clients."""
    given: RoundInput


def load_round(
    connection: Connection, federation_id: int, number: int, clients: Mapping[str, UpdateRow], base_offset: int
) -> StoredRound:
    step, last_step = (federations.global_step(connection, federation_id, number - base_offset + n) for n in (1, 0))
    profiles = {name: _profile(row) for name, row in clients.items() if row.state is not UpdateState.AWAITING}
    updates = {name: _update(row) for name, row in clients.items()}
    given = RoundInput(number, updates, _update(step), _update(last_step), profiles=profiles, base_offset=base_offset)
    return StoredRound(federation_id, clients, step, given)


def _update(row: UpdateRow | None) -> Update | None:
    return Update.from_bytes(row.sketch) if row and row.sketch else None


def _profile(row: UpdateRow) -> UpdateProfile:
    if row.profile:
        return UpdateProfile.from_bytes(row.profile)
    return UpdateProfile(examples=row.examples, left_out=row.left_out)


def load_memory(connection: Connection, federation_id: int, clients: Collection[str]) -> Memory:
    """The federation's memory, with that of these clients and of those that are expected."""
    stored = federations.memory(connection, federation_id)
    past = FederationMemory.from_bytes(stored) if stored else FederationMemory()
    by_client = federations.client_memories(connection, federation_id, {*clients, *past.regulars})
    return Memory(past, {client: ClientMemory.from_bytes(each) for client, each in by_client.items()})


def save_memory(connection: Connection, federation_id: int, changed: Memory) -> None:
    federations.save_memory(connection, federation_id, changed.federation.to_bytes())
    by_client = {client: memory.to_bytes() for client, memory in changed.clients.items()}
    federations.save_client_memories(connection, federation_id, by_client)
