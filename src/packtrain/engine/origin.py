"""A model's provenance: whether its base has changed, and the settings of the run that made it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from packtrain.config.base import CODE_OPTIONS, REWARD_OPTIONS, is_code, is_path_option, is_reward_model
from packtrain.config.engine import ChangedBaseOptions
from packtrain.config.training import LoggingOptions
from packtrain.errors import UsageError
from packtrain.models.hf.model_card import is_local
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.peft.files import ADAPTER_CONFIG
from packtrain.storage.checkpoint_state import STATE
from packtrain.storage.files import read_json
from packtrain.storage.run_layout import FORMAT_VERSION


def check_base(source: Pretrained, options: ChangedBaseOptions) -> None:
    """Refuses an adapter whose base, which it names by a path or a Hub name, has other weights by now."""
    if source.adapter is None or options.accept_changed_base:
        return
    record = source.adapter.record
    if record.base_fingerprint and record.base_fingerprint != source.base_fingerprint:
        raise UsageError(
            f"{source.name} was trained on other weight files than {source.base} now holds. Restore them, or name a "
            f"copy as base_model_name_or_path in its {ADAPTER_CONFIG}. To use the adapter on these weights, add "
            f"--accept-changed-base.{how_to_restore(source, record.base_commit)}"
        )


def config_fingerprint(source: Pretrained) -> str:
    """Hashes the settings in the base's config.json. Runs store it, so it must be the same in every release."""
    settings = read_json(source.fetch_weights() / "config.json")
    settings = {key: value for key, value in settings.items() if key not in ("transformers_version", "_name_or_path")}
    return xxhash.xxh3_128_hexdigest(json.dumps(settings, sort_keys=True).encode())


def how_to_restore(source: Pretrained, commit: object) -> str:
    """A sentence to append, if the earlier weights are on Hugging Face. A folder goes before a Hub name."""
    if source.commit in (None, commit) or not (isinstance(commit, str) and commit.isalnum()):
        return ""
    return f" To get the earlier weights: hf download {source.base} --revision {commit} --local-dir {source.base}"


def record_beside(model: Path) -> dict[str, Any]:
    """The run.json of the run whose final model or checkpoint this is, if there is one."""
    folders = [model, model.resolve().parent] if (model / STATE).exists() else [model]
    for folder in folders:
        if (folder / "run.json").exists():
            return read_json(folder / "run.json", newest_format=FORMAT_VERSION)
    return {}


def settings_beside(model: Path) -> dict[str, Any]:
    settings = record_beside(model).get("settings")
    return settings if isinstance(settings, dict) else {}


def card_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that shaped the model, for its model card."""
    idle = {"model", "output_dir", "cache_dir", "dataset_num_proc", "save_steps", "save_minutes", "save_total_limit"}
    idle |= {"share_weights", *LoggingOptions.model_fields}
    shown = {key: value for key, value in settings.items() if key not in idle and value is not None and value != []}
    return {key: _without_folders(key, value) for key, value in shown.items()}


def _without_folders(key: str, value: Any) -> Any:
    """A model card is published, so a local file goes by its name alone."""
    if isinstance(value, list):
        return [_without_folders(key, each) for each in value]
    if not isinstance(value, str):
        return value
    is_location = (
        is_path_option(key) or key in ("data", "eval_data") or (key in REWARD_OPTIONS and is_reward_model(value))
    )
    is_file = is_local(value) if is_location else key in CODE_OPTIONS and is_code(value)
    return Path(value).name if is_file else value
