"""What a process of ours sees to: signals, the service manager, its exit and its memory."""

import atexit
import gc
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def handle_signals() -> threading.Event:
    """Returns the event that SIGTERM and SIGINT set."""
    stop_asked = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # In a thread of its own: the handler may interrupt the main thread while that holds the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop_asked.set).start())
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a terminal that closes is no reason to stop
    return stop_asked


def notify_systemd(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as channel:
            channel.sendto(message.encode(), "\0" + address[1:] if address.startswith("@") else address)


def exit_past_hung_threads() -> None:
    """End the process now if a periodic task is still running. Python would wait for it, and it is safe to drop."""
    deadline = time.monotonic() + 1
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.main_thread():
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                os._exit(0)


def collect_seldom() -> None:
    """Make garbage collection rare.

    A checkpoint of many tensors is many objects that all stay alive, and each collection would visit them all.
    So would Python's exit, with every object of every library.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


@contextmanager
def loading_libraries() -> Iterator[None]:
    """What is made meanwhile stays for good, so no garbage collection visits it, then or later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def release_freed_memory() -> None:
    """Give freed heap back to the system. glibc would keep it for a process that then idles for hours."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
