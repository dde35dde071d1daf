"""One event loop for all async rewards. It outlives a step, so clients stay connected, and has a thread of its own,
so it also runs beside a notebook's loop."""

import asyncio
import threading
from collections.abc import Awaitable
from concurrent.futures import Future

_SECONDS_TO_END = 5


class BackgroundLoop:
    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._thread = threading.Thread(target=self._run, name="rewards", daemon=True)
        self._thread.start()

    def submit(self, work: Awaitable[object]) -> Future[object]:
        """Its result is the error if it raises one, since a SystemExit would otherwise end the loop."""

        async def outcome() -> object:
            try:
                return await work
            except BaseException as error:
                return error

        return asyncio.run_coroutine_threadsafe(outcome(), self._loop)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(_SECONDS_TO_END)

    def _run(self) -> None:
        with self._runner:  # it cancels what is left
            self._loop.run_forever()
