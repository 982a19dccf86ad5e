"""Gives each watched folder a name that no other folder has at its site, so that two runs never share a stream."""

import logging
from collections.abc import Mapping

from sqlalchemy import Connection

from monitor.config.settings import Folder
from monitor.daemon.state import StateFolder, default_name
from monitor.storage.paths import as_path
from monitor.store import folders as claims
from monitor.util import logs
from monitor.util.text import printable


def claim_names(connection: Connection, site: str, folders: Mapping[str, Folder], state: StateFolder) -> bool:
    """Claim the folders' names in the database. Returns whether a default name was taken, and has been changed.

    A name from the configuration is the user's word that the folder goes on from that name's history.
    """
    is_renamed = False
    for name, folder in folders.items():
        path = printable(str(folder.path))
        if folder.name:
            if (other := claims.claim(connection, site, name, path)) != path:
                logs.event("folder_moved", logging.WARNING, folder=name, old_path=other, path=path)
                claims.reassign(connection, site, name, path)
            continue
        taken, free = set(folders) - {name}, name
        while free != path and not _claim(connection, site, free, path, state.was_named_before(folder.path)):
            taken.add(free)
            free = default_name(folder.path, taken)
        if free != name:
            logs.event("folder_renamed", logging.WARNING, folder=free, reason=f"another folder is {name} at this site")
            state.rename(folder.path, free)
            is_renamed = True
    return is_renamed


def _claim(connection: Connection, site: str, name: str, path: str, was_ours: bool) -> bool:
    if not (was_ours or claims.is_claimed(connection, site, name)):
        recorded = claims.recorded_path(connection, site, name)
        if recorded and not as_path(recorded).is_relative_to(path):
            return False
    return claims.claim(connection, site, name, path) == path
