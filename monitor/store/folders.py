"""Which path each name of a watched folder stands for, at a site."""

from sqlalchemy import Connection, select

from monitor.store.database import upsert
from monitor.store.schema import checkpoint, folder, stream


def claim(connection: Connection, site: str, name: str, path: str) -> str:
    """Give the name to this path if it is free. Returns the path that has it."""
    connection.execute(upsert(connection, folder).on_conflict_do_nothing(), {"site": site, "name": name, "path": path})
    return str(connection.scalar(select(folder.c.path).where(folder.c.site == site, folder.c.name == name)))


def reassign(connection: Connection, site: str, name: str, path: str) -> None:
    connection.execute(folder.update().where(folder.c.site == site, folder.c.name == name).values(path=path))


def claimed(connection: Connection, site: str) -> dict[str, str]:
    """Each name's path."""
    rows = connection.execute(select(folder.c.name, folder.c.path).where(folder.c.site == site))
    return dict(rows.all())


def is_claimed(connection: Connection, site: str, name: str) -> bool:
    return connection.scalar(select(folder.c.path).where(folder.c.site == site, folder.c.name == name)) is not None


def recorded_path(connection: Connection, site: str, name: str) -> str | None:
    """The path of a checkpoint that was recorded under this name. Histories from before claims have only that."""
    query = select(checkpoint.c.path).join_from(stream, checkpoint, checkpoint.c.id == stream.c.head_id)
    query = query.where(stream.c.site == site, stream.c.folder == name)
    path: str | None = connection.scalar(query.order_by(checkpoint.c.id.desc()).limit(1))
    return path
