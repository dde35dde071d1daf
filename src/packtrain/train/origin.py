"""What a run's record says about a model that came from it."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from packtrain.config.training import WatchOptions
from packtrain.errors import UsageError
from packtrain.models.pretrained import Pretrained
from packtrain.storage import read_json
from packtrain.train.layout import FORMAT_VERSION
from packtrain.train.outputs.output import STATE

logger = logging.getLogger(__name__)


def is_overtaken(model: Path) -> bool:
    """Whether this is a run that finished, was then made longer, and has a checkpoint newer than its model."""
    try:
        step = read_json(model / "run.json").get("model_step")
    except UsageError:  # any model may be asked about
        return False
    saved = (path.parent.name.removeprefix("checkpoint-") for path in model.glob(f"checkpoint-*/{STATE}"))
    return isinstance(step, int) and any(number.isdecimal() and int(number) > step for number in saved)


def warn_if_overtaken(model: str) -> None:
    if is_overtaken(Path(model)):
        logger.warning("%s has a checkpoint that is newer than its model. To use that, give it as --model.", model)


def warn_if_base_changed(source: Pretrained) -> None:
    """An adapter names its base by a path or a Hub name, where other weights may stand by now."""
    if source.adapter is None:
        return
    with suppress(UsageError):  # the adapter works without its run's record
        record = _record_beside(Path(source.name))
        if (trained_on := record.get("base_fingerprint")) and trained_on != source.base_fingerprint:
            logger.warning(
                "%s was trained on other weights than %s now holds, so it may behave differently.%s",
                source.name,
                source.base,
                how_to_restore(source, record.get("base_commit")),
            )


def how_to_restore(source: Pretrained, commit: object) -> str:
    """A sentence to append, if the earlier weights are on Hugging Face. A folder goes before a Hub name."""
    if source.commit in (None, commit) or not (isinstance(commit, str) and commit.isalnum()):
        return ""
    return f" To get the earlier weights: hf download {source.base} --revision {commit} --local-dir {source.base}"


def settings_beside(model: Path) -> dict[str, Any]:
    settings = _record_beside(model).get("settings")
    return settings if isinstance(settings, dict) else {}


def _record_beside(model: Path) -> dict[str, Any]:
    """That of the run whose final model or checkpoint this is, if it is one."""
    for folder in (model, model.resolve().parent) if (model / STATE).exists() else (model,):
        if (folder / "run.json").exists():
            return read_json(folder / "run.json", newest_format=FORMAT_VERSION)
    return {}


def card_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that shaped the model."""
    idle = {"model", "output_dir", "cache_dir", "dataset_num_proc", "save_steps", "save_minutes", "save_total_limit"}
    idle |= WatchOptions.model_fields.keys()
    return {key: value for key, value in settings.items() if key not in idle and value is not None and value != []}
