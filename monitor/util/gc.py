"""Python's garbage collector, set for the processes that are ours."""

import gc


def collect_seldom() -> None:
    """A checkpoint of many tensors is many objects that all stay alive; by default, a third of its time goes to
    looking them over again and again.
    """
    gc.set_threshold(100_000)
