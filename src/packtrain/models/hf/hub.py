"""A model's files, from a folder, from S3 or from Hugging Face."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)

from packtrain.errors import UsageError, first_line
from packtrain.models.hf.mirror import local_folder
from packtrain.storage.s3_settings import is_on_s3
from packtrain.storage.tensor_files import shard_names

logger = logging.getLogger(__name__)

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")


class _UnknownFileError(Exception):
    """Hugging Face cannot say whether a model in the cache has some further file."""


def fetch(name: str, filename: str, commit: str | None = None) -> Path | None:
    """Returns the path of one of a model's files, or None if it has no such file. `commit` defaults to the newest."""
    name = local_folder(name, weights=filename.endswith(".safetensors"))
    if Path(name).is_dir():
        return path if (path := Path(name, filename)).is_file() else None
    try:
        return _download(name, filename, commit)
    except _UnknownFileError as error:
        logger.warning("%s is taken to have no %s, since Hugging Face cannot say: %s.", name, filename, error)
        return None


def fetch_all(name: str, filenames: Iterable[str], commit: str | None) -> None:
    """Downloads whichever of the files the model has, into the folder of its config."""
    if _is_folder(name):
        return
    try:
        for filename in filenames:
            if try_to_load_from_cache(name, filename, revision=commit) is None:  # else it is there, or known absent
                _download(name, filename, commit)
    except _UnknownFileError as error:
        logger.warning(
            "%s is taken to have only the files in the cache, since Hugging Face cannot say: %s.", name, error
        )


def folder_at_hand(name: str) -> Path | None:
    """A model's folder, or its place in the cache. The Hub is not asked."""
    if Path(name).is_dir():
        return Path(name)
    cached = None
    with suppress(ValueError):  # the name of a folder that is gone
        cached = try_to_load_from_cache(name, "config.json")
    return Path(cached).parent if isinstance(cached, str) else None


def _download(name: str, filename: str, commit: str | None) -> Path | None:
    if Path(name).exists() or name.startswith((".", "/")) or name.count("/") > 1:
        raise UsageError(f"{name} is not a folder. Give a model's folder, or its Hugging Face name as owner/model.")
    try:
        return Path(hf_hub_download(name, filename, revision=commit))
    except (GatedRepoError, LocalEntryNotFoundError) as error:  # the Hub did not say whether there is such a file
        if not _is_plain_404(error.__cause__):
            _rely_on_cache(name, filename, commit, error)
        return None
    except (RemoteEntryNotFoundError, RepositoryNotFoundError):
        return None
    except Exception as error:  # a malformed name, or any failure of the network or the disk
        raise _not_fetched(name, filename, error) from error


def commit_of(name: str, fetched: Path) -> str | None:
    """The commit of a fetched file, which pins the model's other files against a push. None for a local folder."""
    return None if _is_folder(name) else fetched.parent.name


def _is_folder(name: str) -> bool:
    return is_on_s3(name) or Path(name).is_dir()


def _is_plain_404(error: BaseException | None) -> bool:
    """Whether the error is a 404. A mirror's may lack the header by which the client recognises a missing file."""
    return isinstance(error, HfHubHTTPError) and error.response.status_code == HTTPStatus.NOT_FOUND


def _rely_on_cache(name: str, filename: str, commit: str | None, error: Exception) -> None:
    """Handles a Hub that did not answer: returns if the file is known to be absent, and otherwise raises.

    `hf download` does not record the files that a model lacks, so the cache may be complete. It is trusted only once it
    has the weights, which come last: an interrupted download must not go on without a template or the EOS tokens.
    """
    cause = error.__cause__ or error
    is_known_absent = try_to_load_from_cache(name, filename, revision=commit) is not None
    if is_known_absent or isinstance(cause, OfflineModeIsEnabled):
        return
    if any(isinstance(try_to_load_from_cache(name, each, revision=commit), str) for each in _WEIGHTS):
        raise _UnknownFileError(first_line(cause)) from error
    if isinstance(error, GatedRepoError):
        raise UsageError(f"{name} is gated. Accept its terms on Hugging Face, then run `hf auth login`.") from error
    raise _not_fetched(name, filename, cause) from error


def _not_fetched(name: str, filename: str, error: BaseException) -> UsageError:
    return UsageError(
        f"The model {name} is not a folder here, and fetching its {filename} failed: {first_line(error)}. "
        "Check the name and the connection."
    )


def config_file(name: str, commit: str | None = None) -> Path:
    if path := fetch(name, "config.json", commit):
        return path
    if not _is_folder(name):
        raise UsageError(
            f"The model {name} is neither a folder here nor found on Hugging Face. Check the name and the "
            "variable HF_HUB_OFFLINE, and run `hf auth login` if it is private."
        )
    if Path(name, "run.json").exists():
        raise UsageError(f"{name} holds an unfinished run. Finish it with --resume, or give one of its checkpoints.")
    raise UsageError(f"{name} has no config.json. Give the folder of a whole model, as save_pretrained writes it.")


def fetch_weights(name: str, commit: str | None, stem: str = "model") -> Path:
    """Downloads a model's safetensors files if need be, and returns the folder that holds them."""
    weights = fetch(name, f"{stem}.safetensors", commit)
    if weights is None and (weights := fetch(name, f"{stem}.safetensors.index.json", commit)):
        for shard in shard_names(weights):
            if fetch(name, shard, commit) is None:
                raise UsageError(f"{name} lacks {shard}, or it could not be downloaded. Get it again.")
    if weights is None and commit and constants.HF_HUB_OFFLINE:
        raise UsageError(
            f"The cache has no weights for commit {commit} of {name}, and HF_HUB_OFFLINE is set. Run "
            f"`packtrain fetch {name}` where there is a network."
        )
    if weights is None:
        raise UsageError(
            f"{name} has no {stem}.safetensors, or it could not be downloaded. Pickled weights (.bin) are "
            "never loaded: if you trust them, convert them with save_pretrained."
        )
    return weights.parent
