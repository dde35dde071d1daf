"""Uploads an exported model to the Hugging Face Hub, with no local path in its files."""

import logging
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, Self

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from packtrain.errors import TrainingError, UsageError, first_line, quoted
from packtrain.models.hf.reading import (
    CONFIG,
    GENERATION,
    PROCESSOR_FILES,
    SPECIAL_TOKENS,
    TOKENIZER_CONFIG,
    Files,
    is_model_file,
    set_settings,
    settings_in,
    write_files,
)
from packtrain.models.peft.files import ADAPTER_CONFIG
from packtrain.storage.manifest import is_weights
from packtrain.version import __version__
from packtrain.wording import counted

logger = logging.getLogger(__name__)

_SETTINGS_FILES = (CONFIG, GENERATION, TOKENIZER_CONFIG, SPECIAL_TOKENS, *PROCESSOR_FILES)
_TEXT_KEY = re.compile(r"(^|_)tokens?(_|$)|template|stop_strings|id2label|label2id")  # these may only look like paths
_PATH_KEY = re.compile(r"_(file|path|dir)$")
_LOCAL_PATH = re.compile(r"/[^/]+/|~/|\.\.?/|file://|[A-Za-z]:\\")


@dataclass(frozen=True)
class Repository:
    """A model repository that the user may push to. It need not exist yet."""

    api: HfApi
    name: str  # owner/model
    may_be_public: bool

    @classmethod
    def check(cls, name: str, *, public: bool) -> Self:
        """Finds what would stop the upload. It changes nothing on the Hub."""
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise UsageError(
                f"--push-to-hub cannot be {quoted(name)}. Give a repository's name as owner/model, in letters, "
                "digits and single dots, hyphens or underscores."
            ) from None
        if not (token := get_token()):
            raise UsageError("--push-to-hub needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
        api = HfApi(os.getenv("HF_ENDPOINT"), token=token)  # .env may have been read after the client was imported
        try:
            account = api.whoami()
            name = name if "/" in name else f"{account['name']}/{name}"
            existing = _info(api, name)
        except Exception as error:  # a rejected token, or any failure of the network
            raise UsageError(
                f"Hugging Face did not confirm your access to {name}: {first_line(error)}. Check the token with "
                "`hf auth whoami`, the connection and the variable HF_HUB_OFFLINE."
            ) from None
        role = account.get("auth", {}).get("accessToken", {}).get("role")
        if role == "read":
            raise UsageError("Your Hugging Face token may only read. Run `hf auth login` with one that may write.")
        owners = [account["name"], *(each["name"] for each in account.get("orgs", []))]
        # A fine-grained token need not list the organisations that it may write to.
        if existing is None and role == "write" and name.partition("/")[0].lower() not in map(str.lower, owners):
            raise UsageError(f"You cannot create {name}. Give --push-to-hub one of these owners: {', '.join(owners)}.")
        repository = cls(api, name, public)
        if existing is not None:
            repository._check_visibility(existing)
        return repository

    def push(self, folder: Path, names: Collection[str], *, is_kept: bool) -> str:
        """Uploads the files of `folder` that `names` lists, in one commit, and returns the repository's URL."""
        logger.info("Uploading %s to %s.", counted(len(names), "file"), self.name)
        try:
            url = self.api.create_repo(self.name, private=not self.may_be_public, exist_ok=True)
            info = self.api.model_info(self.name)
            self._check_visibility(info)  # again, since an export can take an hour
            present = [each.rfilename for each in info.siblings or []]
            stale = [name for name in present if CONFIG in names and name not in names and _is_loaded(name)]
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationAdd(name, folder / name) for name in names),
                *(CommitOperationDelete(name) for name in stale),
            ]
            self.api.create_commit(self.name, operations, commit_message=f"Upload with packtrain {__version__}")
        except UsageError:
            raise
        except Exception as error:  # the client has no one type for a failure of the network or the store
            remedy = f"The model is in {folder}, for `hf upload --private`." if is_kept else "Run the export again."
            raise TrainingError(f"Uploading to {self.name} failed: {first_line(error)}. {remedy}") from None
        if self.may_be_public and info.private:
            logger.warning("%s was private, and stays so. Its settings on the Hub can make it public.", self.name)
        return str(url)

    def _check_visibility(self, info: ModelInfo) -> None:
        if not (info.private or self.may_be_public):
            raise UsageError(f"{self.name} is public. Add --public to publish the model there, or choose a new name.")


def _info(api: HfApi, name: str) -> ModelInfo | None:
    try:
        return api.model_info(name)
    except RepositoryNotFoundError:
        return None


def _is_loaded(name: str) -> bool:
    """Whether a loader would read this file of an earlier model, beside the new files or in their place."""
    return is_weights(name) or is_model_file(name) or name == ADAPTER_CONFIG


def remove_local_paths(folder: Path) -> None:
    """Rewrites the settings in which a base's `save_pretrained` has left the paths of its machine."""
    files: Files = {name: (folder / name).read_bytes() for name in _SETTINGS_FILES if (folder / name).exists()}
    for name in files:
        set_settings(files, name, _without_paths(settings_in(files, name)))
    write_files(folder, files)


def _without_paths(value: Any) -> Any:
    """Drops the keys that say where a file was, which loaders fill in again. Any other path keeps its last part."""
    if isinstance(value, list):
        return [_without_paths(each) for each in value]
    if isinstance(value, dict):
        return {
            key: each if _TEXT_KEY.search(key) else _without_paths(each)
            for key, each in value.items()
            if not (key.endswith("name_or_path") or (_PATH_KEY.search(key) and _is_local_path(each)))
        }
    return PureWindowsPath(value).name if _is_local_path(value) else value  # which splits at both kinds of slash


def _is_local_path(value: object) -> bool:
    return isinstance(value, str) and _LOCAL_PATH.match(value) is not None
