"""Running the engine's pieces on Dask."""

from monitor.diff.pieces import Executor


def on_cluster(address: str | None) -> Executor | None:
    return None
