"""Decodes images on a few threads before they are needed, in bounded memory. Pillow and numpy release the GIL."""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor

from packtrain.data.workers import usable_cores

Inputs = Mapping[str, Tensor]
Timer = Callable[[], AbstractContextManager[object]]

MOST_BYTES_AHEAD = 2 * 2**30  # and one more image for each thread
_MOST_THREADS = 8


class Decoder:
    """Holds the inputs of the images that are expected, by their digests, until they are taken."""

    def __init__(self, most_bytes: int = MOST_BYTES_AHEAD) -> None:
        self._most_bytes = most_bytes
        self._timer: Timer = nullcontext
        self._lock = threading.Lock()
        self._idle_threads = min(usable_cores(), _MOST_THREADS)  # a thread ends when it has nothing to do
        self._waiting: dict[int, Callable[[], Inputs]] = {}
        self._started: dict[int, Future[Inputs]] = {}
        self._sizes: dict[int, int] = {}  # in bytes, of those that are done

    def expect(self, images: Mapping[int, Callable[[], Inputs]]) -> None:
        """Replaces what is expected. An image that is already decoded or begun is kept, if it is among them."""
        with self._lock:
            self._started = {digest: future for digest, future in self._started.items() if digest in images}
            self._sizes = {digest: size for digest, size in self._sizes.items() if digest in images}
            self._waiting = {digest: compute for digest, compute in images.items() if digest not in self._started}
            self._start_threads()

    def take(self, digest: int, compute: Callable[[], Inputs]) -> Inputs:
        """Waits for an image that is begun, and decodes any other on the caller's thread."""
        with self._lock:
            self._waiting.pop(digest, None)
            self._sizes.pop(digest, None)
            future = self._started.pop(digest, None)
            self._start_threads()
        if future and future.done():
            return future.result()
        with self._timer():
            return future.result() if future else compute()

    @contextmanager
    def timing_waits(self, timer: Timer) -> Iterator[None]:
        self._timer = timer
        try:
            yield
        finally:
            self._timer = nullcontext

    def _has_work(self) -> bool:
        # The main thread's end is the program's, which would wait for all that is expected.
        is_wanted = bool(self._waiting) and threading.main_thread().is_alive()
        return is_wanted and sum(self._sizes.values()) < self._most_bytes

    def _start_threads(self) -> None:
        for _ in range(min(self._idle_threads, len(self._waiting)) if self._has_work() else 0):
            threading.Thread(target=self._work, name="images").start()
            self._idle_threads -= 1

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._has_work():
                    self._idle_threads += 1
                    return
                digest = next(iter(self._waiting))
                compute = self._waiting.pop(digest)
                future: Future[Inputs] = Future()
                self._started[digest] = future
            try:
                inputs = compute()
            except Exception as error:  # it is raised where the image is taken
                future.set_exception(error)
                continue
            with self._lock:
                if self._started.get(digest) is future:
                    self._sizes[digest] = sum(tensor.nbytes for tensor in inputs.values())
            future.set_result(inputs)
