"""Decodes images on a few threads before they are needed, in bounded memory. Pillow and numpy release the GIL."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from packtrain.data.workers import usable_cores

Inputs = Mapping[str, Tensor]

MOST_BYTES_AHEAD = 2 * 2**30  # and one more image for each thread
_MOST_THREADS = 8


class Decoder:
    """Holds the inputs of the images that are expected, by their digests, until they are taken."""

    def __init__(self, most_bytes: int = MOST_BYTES_AHEAD) -> None:
        self._most_bytes = most_bytes
        self._threads = min(usable_cores(), _MOST_THREADS)
        self._pool = ThreadPoolExecutor(self._threads, "images")  # its threads start with the first image
        self._lock = threading.RLock()
        self._waiting: dict[int, Callable[[], Inputs]] = {}
        self._started: dict[int, Future[Inputs]] = {}

    def expect(self, images: Mapping[int, Callable[[], Inputs]]) -> None:
        """Replaces what is expected. An image that is already decoded or begun is kept, if it is among them."""
        with self._lock:
            self._started = {digest: future for digest, future in self._started.items() if digest in images}
            self._waiting = {digest: compute for digest, compute in images.items() if digest not in self._started}
            self._start_more()

    def take(self, digest: int, compute: Callable[[], Inputs]) -> Inputs:
        """Waits for an image that is begun, and decodes any other on the caller's thread."""
        with self._lock:
            self._waiting.pop(digest, None)
            future = self._started.pop(digest, None)
            self._start_more()
        return future.result() if future else compute()

    def _start_more(self) -> None:
        with self._lock:
            while self._waiting and self._has_room():
                digest = next(iter(self._waiting))
                try:
                    self._started[digest] = future = self._pool.submit(self._waiting.pop(digest))
                except RuntimeError:  # the program is ending
                    return
                future.add_done_callback(lambda _: self._start_more())

    def _has_room(self) -> bool:
        done = [future for future in self._started.values() if future.done()]
        held = sum(tensor.nbytes for future in done if not future.exception() for tensor in future.result().values())
        return len(self._started) - len(done) < self._threads and held < self._most_bytes
