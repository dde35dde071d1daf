"""How data, models and run folders reach S3. It needs none of the `s3` extra."""

import os
from typing import Any

S3_ATTEMPTS = 6  # of each request; botocore's pauses between them add up to about 15 seconds


def is_on_s3(location: str) -> bool:
    return location.startswith(("s3://", "s3a://"))


def s3_settings() -> tuple[str | None, dict[str, Any]]:
    """The endpoint, which is None for AWS itself, and botocore's config."""
    endpoint = os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL") or os.getenv("S3_ENDPOINT_URL")
    # The standard mode's pauses start at 50 ms, so an outage of two seconds would end a run.
    config: dict[str, Any] = {"retries": {"mode": "legacy", "total_max_attempts": S3_ATTEMPTS}}
    if endpoint and "AWS_REQUEST_CHECKSUM_CALCULATION" not in os.environ:  # Google's store rejects botocore's
        config["request_checksum_calculation"] = "when_required"
    return endpoint or None, config
