"""From flags, arguments and config files to checked options, with errors in the user's terms."""

import difflib
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from packtrain.config.base import Options, flag
from packtrain.config.training import ParallelOptions
from packtrain.errors import UsageError, first_line

AnyOptions = TypeVar("AnyOptions", bound=Options)


def keys_of(schema: type[Options]) -> list[str]:
    return [field.alias or name for name, field in schema.model_fields.items()]


def subset(options: Options, schema: type[Options]) -> dict[str, Any]:
    """The values in `options` that `schema` also has."""
    return {name: value for name, value in options if name in schema.model_fields}


def override(base: Mapping[str, Any], given: Mapping[str, Any], *, new_layout: bool = True) -> dict[str, Any]:
    """`given` over `base`. Of options that decide the same thing, giving one replaces the others too.

    With `new_layout`, any option for several GPUs replaces the whole layout, which may not fit another number of them.
    """
    rivals = (
        {"batch_size", "batch_tokens"},
        {"max_steps", "num_train_epochs"},
        {"eval_data", "eval_fraction"},
        {"recompute", "gradient_checkpointing"},
    )
    replaced = {key for pair in rivals if pair & given.keys() for key in pair}
    if given.get("sharding", "hybrid") != "hybrid":
        replaced.add("shard_size")
    if new_layout and given.keys() & ParallelOptions.model_fields.keys():
        replaced |= ParallelOptions.model_fields.keys() - {"nproc"}
    return {key: value for key, value in base.items() if key not in replaced} | dict(given)


# TRL options whose counterparts here have another meaning, so that the nearest spelling would mislead.
_TRL_ADVICE = {
    "per_device_train_batch_size": "Use --batch-size, the examples in a whole optimizer step.",
    "gradient_accumulation_steps": "Multiply it into --batch-size; steps are cut up for you.",
    "warmup_ratio": "Give the share to --warmup-steps.",
    "packing": "Packing is always on.",
    "bf16": "Use --dtype bfloat16.",
    "model_name_or_path": "Use --model.",
    "dataset_name": "Use --data.",
    "dataset_config": "Use --data owner/dataset/subset.",
    "dataset_train_split": "Use --data owner/dataset:split.",
    "dataset_text_field": "Use --columns text=NAME.",
    "assistant_only_loss": "That is the default; see --train-on.",
    "completion_only_loss": "That is the default; see --train-on.",
    "precompute_ref_log_probs": "That is always done.",
    "rpo_alpha": "Use --loss-type sigmoid,sft with --loss-weights.",
    "use_peft": "Give --lora-r, such as --lora-r 16.",
    "load_in_8bit": "Only --load-in-4bit is offered.",
    "max_prompt_length": "Use --max-length, for a prompt and its completion; a longer prompt is dropped.",
    "chat_template_kwargs": "Give the rows a column of that name.",
    "steps_per_generation": "Each batch is one step, or --num-iterations of them.",
    "n": "Use --num-generations.",
    "max_tokens": "Use --max-new-tokens.",
    "do_sample": "It samples unless --temperature is 0.",
    "repetition_penalty": "There is none, since the sampled policy would then not be the trained one.",
    "reward_funcs": "Use --reward.",
    "use_vllm": "packtrain samples with the weights that it trains, and needs no second engine.",
    "generation_batch_size": "Use --batch-size, the completions in a step.",
    "log_completions": "They go into completions.jsonl; see --num-completions-to-log.",
    "resume_from_checkpoint": "Use --resume.",
}


def unknown_option(key: str, known: Iterable[str], place: str = "") -> UsageError:
    nearest = difflib.get_close_matches(key, list(known), n=1, cutoff=0.7)
    advice = f"Did you mean {flag(nearest[0])}?" if nearest else "--help lists the options."
    return UsageError(f"{place}Unknown option {flag(key)}. {_TRL_ADVICE.get(key, advice)}")


def parse(schema: type[AnyOptions], values: Mapping[str, Any]) -> AnyOptions:
    """Checks `values`, and reports what is wrong in the user's terms."""
    known = keys_of(schema)
    for key in values:
        if key not in known:
            raise unknown_option(key, known)
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise UsageError("\n".join(_explain(problem) for problem in error.errors())) from None


def _explain(problem: Mapping[str, Any]) -> str:
    reason: str = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return f"{reason[0].upper()}{reason[1:]}."
    if problem["type"] == "missing":
        return f"{flag(problem['loc'][0])} is required."
    return f"{flag(problem['loc'][0])} cannot be {problem['input']!r:.80}: {reason[0].lower()}{reason[1:]}."


CONFIG_FORMAT = 1


def read_config(path: str, schema: type[Options]) -> dict[str, Any]:
    """The options in a TOML file, whose keys may use hyphens or underscores."""
    try:
        raw = Path(path).expanduser().read_bytes()
        table = tomllib.loads(raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Check the path given to --config.") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f'{path} is not valid TOML: {first_line(error)}. Write lines like model = "name".') from error
    values: dict[str, Any] = {}
    for written, value in table.items():
        key = written.replace("-", "_")
        if key in values:
            raise UsageError(f"{path}: {flag(key)} is set twice. Remove one.")
        if isinstance(value, dict) and key != "columns":
            raise UsageError(f"{path}: [{written}] is a table. Put every option at the top level.")
        if key != "format_version" and key not in keys_of(schema):
            raise unknown_option(key, keys_of(schema), f"{path}: ")
        values[key] = value
    if (version := values.pop("format_version", CONFIG_FORMAT)) != CONFIG_FORMAT:
        raise UsageError(f"{path} has format version {version!r}, and this packtrain reads 1. Upgrade packtrain.")
    return values
