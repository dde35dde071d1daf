"""Loads the settings of object stores and the Hub from a `.env` file."""

import os
from pathlib import Path

from packtrain.credentials import hide_secrets_of
from packtrain.errors import UsageError

_PREFIXES = ("AWS_", "S3_", "HF_", "GOOGLE_", "GCSFS_", "AZURE_", "PACKTRAIN_")
_MOST_ENV_BYTES = 2**20


def load_env_file() -> None:
    """Reads the working folder's `.env`. Variables that are already set win, and those of other programs are left."""
    path = Path(".env")
    if not path.is_file():
        return
    if path.stat().st_size > _MOST_ENV_BYTES:
        raise UsageError(f".env is larger than the limit of {_MOST_ENV_BYTES >> 20} MiB. Keep only settings in it.")
    from dotenv import dotenv_values

    try:
        values = dotenv_values(path, interpolate=False, encoding="utf-8-sig")
        for name, value in values.items():
            if name.startswith(_PREFIXES) and value is not None:
                os.environ.setdefault(name, value)
    except (OSError, ValueError) as error:
        raise UsageError(f".env cannot be read ({type(error).__name__}). Save it as UTF-8 text.") from None
    hide_secrets_of(values)  # a reward function may read the others itself
