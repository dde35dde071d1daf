"""Say whether a job fits a GPU, with which settings, how fast and at what cost."""

from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any, Literal, get_origin

from packtrain.config.base import JsonOptions, Name, flag
from packtrain.config.command_line import command_line
from packtrain.config.commands import TargetOptions
from packtrain.config.data import Data
from packtrain.config.parsing import keys_of, parse
from packtrain.config.training import TrainingOptions
from packtrain.console.terminal import emit, gib, printable
from packtrain.errors import UsageError
from packtrain.methods.registry import METHODS
from packtrain.wording import counted


class OwnPlanOptions(TargetOptions, JsonOptions):
    """plan"""

    method: Literal[*METHODS] = "sft"  # type: ignore[valid-type]
    """the command to plan for"""


class PlanOptions(OwnPlanOptions, *(each.options for each in METHODS.values())):  # type: ignore[misc]
    # This class only lists the flags of all methods. The chosen method's own schema validates their values.
    common = ("model", "gpu", "method", "data", "lora_r", "max_length", "batch_size", "nproc")
    without = ()

    loss_type: list[str] = []
    """as for the method"""
    beta: float | None = None
    """as for the method"""
    data: Data = None
    """as for training (default: rows that all have --max-length)"""
    output_dir: Name = ""
    """only for the command that is printed"""


def run(given: dict[str, Any]) -> None:
    own = keys_of(OwnPlanOptions)
    target = parse(OwnPlanOptions, {key: value for key, value in given.items() if key in own})
    training = {key: value for key, value in given.items() if key not in own}
    options = _parsed(target.method, training)

    from packtrain.tools.plan import plan

    report = plan(target.method, options, target)
    training |= {"sharding": report["sharding"]} if report["sharding"] else {}
    report["command"] = _command(target.method, training, report["settings"]) if report["fits"] else None
    emit(report if target.json_output else printable("\n".join(_lines(options, report))))


def _parsed(method: str, training: Mapping[str, Any]) -> TrainingOptions:
    schema = METHODS[method].options
    values = {"data": None, "output_dir": "unused", **training}
    for key, value in training.items():
        if key not in keys_of(schema):
            other = next(name for name, each in METHODS.items() if key in keys_of(each.options))
            raise UsageError(f"{flag(key)} is for {other}. Add --method {other}, or leave it out.")
        if isinstance(value, list) and len(value) == 1 and get_origin(schema.model_fields[key].annotation) is Literal:
            values[key] = value[0]  # the flag takes several, since another method does
    return parse(schema, values)


def _command(method: str, training: Mapping[str, Any], memory_config: Mapping[str, Any]) -> str:
    blanks = {key: key.upper() for key in METHODS[method].options.plan_blanks}
    chosen = {key: value for key, value in memory_config.items() if key != "cuda_graphs"}
    options = {"model": None, "data": "DATA", "output_dir": "OUTPUT", **blanks, **training, **chosen}
    options.pop("gradient_checkpointing", None)  # --recompute says it
    return command_line(method, options)


def _lines(options: TrainingOptions, report: Mapping[str, Any]) -> Iterator[str]:
    gpus = f"{report['gpus']} x {report['gpu']}" if report["gpus"] > 1 else report["gpu"]
    gpus += f" with --sharding {report['sharding']}" if report["sharding"] else ""
    parameters = f"{report['parameters']:,} parameters"
    if report["active_parameters"] < report["parameters"]:
        parameters += f", {report['active_parameters']:,} active for a token"
    yield f"{options.model}: {parameters}, {report['trained_parameters']:,} trained, on {gpus}"
    if options.data is None:
        yield f"Without --data, every row is taken to have --max-length, {report['max_length']:,} tokens."
    if options.plan_note:
        yield options.plan_note
    if report["is_rough"]:
        yield "These figures are rough, since the job does not run on packtrain's fused kernels."
    yield ""
    for name, size in {**report["parts"], "peak on each GPU": report["peak_bytes"]}.items():
        yield f"  {name:<18}{size / 2**30:9,.2f} GiB"
    yield ""
    needed, available = gib(report["needed_bytes"]), gib(report["available_bytes"])
    if report["fits"]:
        yield f"It fits: with a margin it needs {needed}, and {available} are available."
        if pinned := report["host_bytes"]:
            yield f"It offloads the blocks' inputs, and so also needs {gib(pinned)} of the host's memory for each GPU."
        if given := report["given_needed_bytes"]:
            yield f"The memory options that you gave would need {gib(given)}, so the command has others."
        yield from _step_time(report)
        if report["spans_machines"]:
            yield "On several machines, start it with torchrun in place of --nproc. Their network may slow it."
        yield from filter(None, [report["hint"]])
        yield from ("", report["command"])
        return
    yield f"It does not fit: with a margin it needs at least {needed}, and {available} are available."
    yield from filter(None, [report["hint"]])
    yield "Any one of these would fit:" if report["remedies"] else "Choose a smaller model or a larger GPU."
    for remedy in report["remedies"]:
        yield f"  {remedy['name']}: {remedy['flags']} (at least {gib(remedy['needed_bytes'])})"


def _step_time(report: Mapping[str, Any]) -> Iterator[str]:
    if "step_seconds" not in report:
        yield "Name a listed GPU with --gpu to see the time."
        return
    yield "A step takes about {step_seconds:.3g} s, at {tokens_per_second:,.0f} tokens/s.".format_map(report)
    if report["seconds"]:
        cost = f", or ${report['dollars']:,.2f}" if report["dollars"] else ""
        hours = report["seconds"] * report["gpus"] / 3600
        time = timedelta(seconds=round(report["seconds"]))
        yield f"A run of {counted(report['steps'], 'step')} takes about {time}: {hours:,.2f} GPU hours{cost}."
    else:
        yield "Give --data or --max-steps to see the whole run's time."
    price = report["dollars_per_million_tokens"]
    yield f"A million tokens cost ${price:.3g}." if price else "Give --price-per-hour to see the cost in dollars."
