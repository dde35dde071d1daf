"""The objects under one prefix on S3. boto3 pages, retries and splits large files; every failure becomes an OSError."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import boto3
from boto3.exceptions import Boto3Error, S3UploadFailedError
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from packtrain.credentials import public_name
from packtrain.errors import UsageError, first_line
from packtrain.storage.s3_settings import S3_ATTEMPTS, s3_settings

# The other transfer client, which boto3 may choose on GPU instances, has retries and checksums of its own.
_TRANSFER = TransferConfig(multipart_threshold=2**26, multipart_chunksize=2**26, preferred_transfer_client="classic")


class _NoConditionalWrites(OSError):
    pass


_ERRORS = {403: PermissionError, 404: FileNotFoundError, 412: FileExistsError, 501: _NoConditionalWrites}


class Object(NamedTuple):
    content: bytes
    etag: str
    age: float  # in seconds, by the server's clock alone


class Bucket:
    def __init__(self, url: str) -> None:
        if re.match(r"[^/]*(@|:.*@)", url.partition("://")[2]) or "?" in url:  # a secret key may hold a slash
            raise UsageError(f"{public_name(url)} is more than s3://bucket/prefix. Give keys as AWS_ variables.")
        self._bucket, _, prefix = url.partition("://")[2].partition("/")
        self._prefix = f"{prefix.rstrip('/')}/" if prefix else ""
        self.has_conditional_writes = True  # until the store shows otherwise

    def entries(self) -> list[str]:
        """The files and folders at the top."""
        keys = self._list("list_objects_v2", "[CommonPrefixes[].Prefix, Contents[].Key][]", Delimiter="/")
        return sorted(key.removeprefix(self._prefix).rstrip("/") for key in keys)

    def files(self, start: str) -> list[str]:
        """The files, at any depth, whose name begins with `start`."""
        keys = self._list("list_objects_v2", "Contents[].Key", start)
        return [key.removeprefix(self._prefix) for key in keys if not key.endswith("/")]

    def etags(self) -> dict[str, str]:
        """Of the files at any depth. One changes whenever its file does."""
        found = self._list("list_objects_v2", "Contents[].[Key, ETag]")
        return {key.removeprefix(self._prefix): etag for key, etag in found if not key.endswith("/")}

    def read(self, name: str) -> Object:
        with _as_os_errors():
            found = self._client.get_object(Bucket=self._bucket, Key=self._prefix + name)
            now = found["ResponseMetadata"]["HTTPHeaders"].get("date")
            age = (parsedate_to_datetime(now) - found["LastModified"]).total_seconds() if now else 0
            return Object(found["Body"].read(), found["ETag"], age)

    def write(self, name: str, text: str, **condition: str) -> None:
        self._call("put_object", name, Body=text.encode(), **condition)

    def replace(self, name: str, text: str, etag: str | None) -> bool:
        """Writes only over the object with that ETag, or with None only where there is none. Returns whether it did.

        On a store without conditional writes, another write can come between the check and this one.
        """
        if self.has_conditional_writes:
            try:
                self.write(name, text, **{"IfMatch": etag} if etag else {"IfNoneMatch": "*"})
                return True
            except (FileExistsError, FileNotFoundError):
                return False
            except _NoConditionalWrites:
                self.has_conditional_writes = False
        current = None
        with suppress(FileNotFoundError):
            current = self.read(name).etag
        if current == etag:
            self.write(name, text)
        return current == etag

    def upload(self, file: Path, name: str) -> None:
        # If the answer that completes a multipart upload is lost, a store may deny the upload when botocore asks again.
        with suppress(FileNotFoundError):
            return self._call("upload_file", name, Filename=str(file), Config=_TRANSFER)
        return self._call("upload_file", name, Filename=str(file), Config=_TRANSFER)

    def download(self, name: str, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self._call("download_file", name, Filename=str(file), Config=_TRANSFER)

    def copy(self, name: str, target: str) -> None:
        self._call("copy", target, CopySource={"Bucket": self._bucket, "Key": self._prefix + name}, Config=_TRANSFER)

    def delete(self, name: str) -> None:
        self._call("delete_object", name)

    def abort_uploads(self, patterns: Sequence[str]) -> None:
        """Aborts the multipart uploads that a killed job left. Their parts are billed, and no listing shows them."""
        with suppress(PermissionError, FileNotFoundError):  # this needs permissions of its own
            for upload in self._list("list_multipart_uploads", "Uploads"):
                name = upload["Key"].removeprefix(self._prefix)
                if any(fnmatch(name, pattern) for pattern in patterns):
                    self._call("abort_multipart_upload", name, UploadId=upload["UploadId"])

    def _call(self, method: str, name: str, **arguments: Any) -> None:
        with _as_os_errors():
            getattr(self._client, method)(Bucket=self._bucket, Key=self._prefix + name, **arguments)

    def _list(self, method: str, jmespath: str, start: str = "", **arguments: str) -> list[Any]:
        with _as_os_errors():
            paginator = self._client.get_paginator(method)
            pages = paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + start, **arguments)
            return list(filter(None, pages.search(jmespath)))  # an empty page gives None

    @cached_property
    def _client(self) -> Any:
        endpoint, config = s3_settings()
        client = boto3.Session().client("s3", endpoint_url=endpoint, config=Config(**config))
        client.meta.events.register("needs-retry.s3.PutObject", _pause_after_conflict)
        return client


def _pause_after_conflict(response: Any, attempts: int, **_: object) -> float | None:
    """Has botocore retry a 409, which two conditional writes at once can both get. Returns the seconds to wait."""
    return 0.5 if response and response[0].status_code == 409 and attempts < S3_ATTEMPTS else None


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """The new error is not chained, since the original's text may hold a secret."""
    try:
        yield
    except (ClientError, BotoCoreError, Boto3Error, ValueError) as error:
        cause = error.__context__ if isinstance(error, S3UploadFailedError) else error
        status = cause.response["ResponseMetadata"]["HTTPStatusCode"] if isinstance(cause, ClientError) else 0
        raise _ERRORS.get(status, OSError)(first_line(cause or error)) from None
