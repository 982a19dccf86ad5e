"""The table of access tokens."""

from sqlalchemy import Column, Table, Text

from monitor.store.schema.columns import Id, Moment, metadata, required

token = Table(
    "ckptmon_token",
    metadata,
    Column("id", Id, primary_key=True),
    *required(Text, "name", "role"),
    Column("digest", Text, nullable=False, unique=True),  # SHA-256 of the token, in hexadecimal
    Column("created_at", Moment, nullable=False),
    Column("revoked_at", Moment),
)
