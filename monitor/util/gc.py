"""Memory management for the processes that are ours."""

import gc


def collect_seldom() -> None:
    """Make garbage collection rare.

    A checkpoint of many tensors is many objects that all stay alive, and each collection would visit them all.
    """
    gc.set_threshold(100_000)


def release_freed_memory() -> None:
    """Give freed heap back to the system. glibc would keep it for a process that then idles for hours."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
