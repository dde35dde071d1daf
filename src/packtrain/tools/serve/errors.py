"""Errors as OpenAI's API spells them."""

from typing import Any

from packtrain.credentials import without_secrets

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(without_secrets(message))
        self.status = status
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body: dict[str, Any] = {"error": {"message": str(self), "type": kind, "param": param, "code": code}}
