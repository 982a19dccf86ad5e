"""The private tables. The public views over them are made by the migrations."""

from monitor.store.schema import finding_indexes
from monitor.store.schema.columns import Moment, metadata
from monitor.store.schema.federations import client_memory, federation, round_, superseded_update, update
from monitor.store.schema.runs import (
    checkpoint,
    delivery,
    diff,
    finding,
    folder,
    follow_up,
    gate,
    stream,
    tensor,
    tensor_diff,
)
from monitor.store.schema.tokens import token
from monitor.store.schema.uploads import outbox, remote_row, site, upstream

__all__ = [
    "Moment",
    "checkpoint",
    "client_memory",
    "delivery",
    "diff",
    "federation",
    "finding",
    "finding_indexes",
    "folder",
    "follow_up",
    "gate",
    "metadata",
    "outbox",
    "remote_row",
    "round_",
    "site",
    "stream",
    "superseded_update",
    "tensor",
    "tensor_diff",
    "token",
    "update",
    "upstream",
]
