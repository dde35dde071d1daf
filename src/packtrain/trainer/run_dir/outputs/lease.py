"""One job at a time on S3: an object that names its holder, who keeps rewriting it.

Every write is conditional on the ETag last seen, so of two jobs only one can win. A lease that nobody has
renewed for a while is free. Its age comes from the server, so the machines' clocks need not agree.

On a store without conditional writes, a job writes, waits for any rival's write to land, and reads who holds the lease.
"""

import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
from pydantic import BaseModel, Field, ValidationError

from packtrain.rank_info import this_machine
from packtrain.storage.bucket import Bucket, Object
from packtrain.trainer.run_dir.outputs.output import ClaimLost

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 10.0
EXPIRY_SECONDS = 90.0
SETTLING_SECONDS = 2.0

_NAME = ".lease"


class _Holder(BaseModel):
    job: str
    machine: str
    process: int = Field(gt=0, lt=2**31)
    renewals: int = 0  # gives each write a new ETag


class Lease:
    def __init__(self, url: str) -> None:
        self._url = url
        self._bucket = Bucket(url)  # with connections of its own, so that no upload delays a renewal
        self._me = _Holder(job=uuid.uuid4().hex, machine=this_machine(), process=os.getpid())
        self._lock = threading.Lock()
        self._is_lost = False

    def acquire(self) -> bool:
        """Takes the lease, and returns whether it did. Another job's is watched until it is renewed or expires."""
        found, holder = self._read()
        if found and not (holder and holder.machine == self._me.machine and not psutil.pid_exists(holder.process)):
            deadline = time.monotonic() + EXPIRY_SECONDS - max(found.age, 0)
            while found and (left := deadline - time.monotonic()) > 0:
                logger.info("Waiting up to %g s for the last job's lease on %s to expire.", EXPIRY_SECONDS, self._url)
                time.sleep(min(left, HEARTBEAT_SECONDS / 5))
                found, latest = self._read()
                if found and latest != holder:
                    return False
        if not self._write_over(found):
            return False
        if self._bucket.has_conditional_writes and not self._bucket.replace(_NAME, self._me.model_dump_json(), None):
            return True
        self._bucket.has_conditional_writes = False  # the store refuses them, or has just ignored one
        time.sleep(SETTLING_SECONDS)
        return self._is_me(self._read()[1])

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Renews the lease in a thread, and gives it up at the end."""
        ended = threading.Event()
        heartbeat = threading.Thread(target=self._beat, args=(ended,), name="packtrain lease", daemon=True)
        heartbeat.start()
        try:
            yield
        finally:
            ended.set()
            heartbeat.join()
            with suppress(OSError, ClaimLost):  # it expires in any case
                self.renew()
                self._bucket.delete(_NAME)

    def renew(self) -> None:
        """Raises `ClaimLost` if another job has the lease. Otherwise none can take it for `EXPIRY_SECONDS`."""
        with self._lock:
            if not self._is_lost:
                found, holder = self._read()
                self._is_lost = not (self._is_me(holder) and self._write_over(found))
        self.check()

    def check(self) -> None:
        if self._is_lost:
            raise ClaimLost(
                f"Another job has taken over {self._url}, so this one has stopped without saving. Let that one "
                "finish, or end it and add --resume."
            )

    def _beat(self, ended: threading.Event) -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            with suppress(OSError, ClaimLost):  # an outage costs nothing unless another job comes, and `check` tells
                self.renew()

    def _read(self) -> tuple[Object | None, _Holder | None]:
        try:
            found = self._bucket.read(_NAME)
            return found, _Holder.model_validate_json(found.content)
        except FileNotFoundError:
            return None, None
        except ValidationError:
            return found, None

    def _is_me(self, holder: _Holder | None) -> bool:
        return holder is not None and holder.job == self._me.job

    def _write_over(self, found: Object | None) -> bool:
        self._me.renewals += 1
        etag = found.etag if found else None
        # A write whose answer was lost is refused when it is sent again.
        return self._bucket.replace(_NAME, self._me.model_dump_json(), etag) or self._is_me(self._read()[1])
