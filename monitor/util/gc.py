"""Python's garbage collector, set for the processes that are ours."""

import gc


def collect_seldom() -> None:
    """Make garbage collection rare.

    A checkpoint of many tensors is many objects that all stay alive, and each collection would visit them all.
    """
    gc.set_threshold(100_000)
