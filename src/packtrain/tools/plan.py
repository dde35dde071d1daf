"""The `plan` command: whether a job fits a GPU, with which settings, how fast and at what cost. It loads no model."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from packtrain.config.base import is_model_option
from packtrain.config.commands import TargetOptions
from packtrain.config.training import TrainingOptions
from packtrain.data.preparation import Prepared
from packtrain.data.workload import BatchWorkload
from packtrain.distributed.mesh import MeshShape, Ranks
from packtrain.distributed.parallelize import check_layout
from packtrain.engine.device import check_fp8, default_device
from packtrain.engine.encoders import encoder_for
from packtrain.engine.markers import tokens_in
from packtrain.engine.model_choice import model_in, open_model
from packtrain.errors import UsageError
from packtrain.launch.joining import layouts_for
from packtrain.methods.data import MethodData
from packtrain.methods.registry import METHODS
from packtrain.models.added_tokens import VOCABULARY_MULTIPLE, AddedTokens, read_tokens
from packtrain.models.hf.hub import config_file
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.hf.spec import ModelSpec
from packtrain.models.markers import markers_among, untrained_markers
from packtrain.models.peft.adapter import check_options
from packtrain.models.summary import ModelSummary
from packtrain.models.vision.loading import check_tower_option
from packtrain.planner import gpu_memory as readings
from packtrain.planner.gpus import UNLISTED, Gpu, gpu_at, listed_gpu
from packtrain.planner.layouts import fastest_layout, on_nodes_of
from packtrain.planner.memory_model import host_bytes
from packtrain.planner.remedies import remedies
from packtrain.planner.search import CONTEXT_BYTES, Planner
from packtrain.planner.task import Task
from packtrain.storage.tensor_files import TensorFiles
from packtrain.trainer.autoconfig import host_room

_GPUS_IN_A_NODE = 8


def plan(method: str, settings: TrainingOptions, target: TargetOptions) -> dict[str, Any]:
    names = {key: name for key, name in settings if is_model_option(key) and name}
    settings = settings.model_copy(update={key: model_in(name, read_weights=False) for key, name in names.items()})
    data = METHODS[method].load().data_for(settings)
    gpu, room = _gpu(target)
    spec = ModelSpec.named(settings.model, settings.trust_remote_code)
    spec.require(method, *data.kinds)
    sources, eval_sources = ([], []) if settings.data is None else data.open()
    spec = data.model_to_train(spec)
    check_options(settings, spec.adapter)
    check_tower_option(spec, settings)
    summary = ModelSummary.of(spec, settings)
    node_size = min(settings.nproc, _GPUS_IN_A_NODE)
    layouts = layouts_for(settings, settings.nproc, node_size)
    itemsize = _itemsize(settings, gpu)
    capabilities = summary.capabilities
    check_layout(spec, settings, next(iter(layouts.values())))  # the planner passes over others that cannot work
    spec.check_trainable(settings)
    if settings.fp8:
        capabilities.require("fp8", "--fp8", settings.model)
    if settings.recompute == "offload":
        capabilities.require("offload", "--recompute offload", settings.model)

    max_length = spec.length_limit(settings.max_length)
    if settings.data is None:
        summary = summary.grown(_blank_tokens(settings, summary.vocabulary))
        longest = 2 * max_length if spec.kind == "seq2seq" else max_length  # a source and a target
        workload, scale = data.blank_workload(longest, capabilities.shares_up_to)
        steps = settings.max_steps if settings.max_steps > 0 else None
    else:
        model = data.model_to_train(open_model(settings.model, settings, is_checked=True))
        encoder = encoder_for(model, settings)
        data.load(sources, eval_sources, encoder, capabilities.shares_up_to)
        summary = summary.grown(model.added, _markers(model, data.trained, settings) if summary.is_adapter else ())
        step_plan = data.steps()
        workload, scale = data.workload(step_plan), 1.0
        steps = step_plan.total
    reference = None if data.reference_model is None else ModelSummary.of_reference(data.reference_model, settings)

    def task_on(mesh: MeshShape) -> Task:
        others = reference, data.frozen_models(spec, mesh)
        task = Task(summary, workload, gpu, mesh, itemsize, settings.fp8, settings.master_weights, *others)
        is_here = target.gpu is None and target.gpu_memory_gib is None  # another machine's host is unknown
        return task._replace(host_room=host_room(task, node_size)) if is_here else task

    planners = {name: Planner(on_nodes_of(task_on(each), node_size), settings) for name, each in layouts.items()}
    sharding = fastest_layout(planners, room)
    task = task_on(mesh := layouts[sharding])
    planner = Planner(task, settings)
    given = planner.best(room)
    best = given if given.needed_bytes <= room else planner.best(room, override=True)  # as training would
    report = {
        "fits": best.needed_bytes <= room,
        "peak_bytes": best.peak_bytes,
        "needed_bytes": best.needed_bytes,
        "available_bytes": room,
        "host_bytes": host_bytes(task, best.memory_config),
        "parts": best.parts,
        "parameters": summary.parameters + task.tower.parameters,
        "active_parameters": summary.active + task.tower.parameters,
        "trained_parameters": summary.trained + task.tower.trained,
        "gpu": gpu.name,
        "gpus": mesh.size,
        "sharding": sharding if mesh.data > 1 else None,
        "spans_machines": mesh.size > _GPUS_IN_A_NODE,
        "is_rough": not (capabilities.exact_plan and task.has_fast_path),
        "max_length": max_length,
        "largest_example_tokens": workload.trained.largest,
        "settings": best.memory_config._asdict(),
        "steps": steps,
    }
    if not report["fits"]:
        changes = [each._asdict() for each in remedies(task, settings, room)]
        return report | {"remedies": changes, "hint": planner.host_shortage()}
    report["hint"] = planner.hint(best, room)
    report["given_needed_bytes"] = None if best is given else given.needed_bytes
    if not gpu.is_listed:
        return report
    tokens = sum(BatchWorkload.of(step).tokens for step in workload.steps) / len(workload.steps)
    seconds = planner.step_time.step_seconds(best.memory_config, times=scale) + scale * best.sampling_seconds
    return report | _time_and_cost(data, target.price_per_hour, seconds, scale * tokens, steps)


def _gpu(options: TargetOptions) -> tuple[Gpu, int]:
    """The GPU to plan for, and the bytes of it that a job can have."""
    if options.gpu is None and options.gpu_memory_gib is None:
        if (usable_bytes := readings.usable_bytes(device := default_device())) is None:
            raise UsageError("This machine has no GPU. Name one, as in --gpu h100, or give --gpu-memory-gib.")
        return gpu_at(device), usable_bytes - torch.cuda.memory_allocated(device)
    gpu = UNLISTED if options.gpu is None else listed_gpu(options.gpu)
    if options.gpu_memory_gib is not None:
        gpu = gpu._replace(mib=round(options.gpu_memory_gib * 1024))
    return gpu, max(gpu.bytes - CONTEXT_BYTES, 0)


def _itemsize(settings: TrainingOptions, gpu: Gpu) -> int:
    if settings.dtype == "bfloat16" and not gpu.has_bfloat16:
        raise UsageError(f"The {gpu.name} has no bfloat16. Use --dtype float32.")
    is_bfloat16 = settings.dtype != "float32" and gpu.has_bfloat16
    if settings.fp8:
        check_fp8(settings, gpu.name, has_fp8=gpu.has_fp8, is_bfloat16=is_bfloat16)
    return 2 if is_bfloat16 else 4


def _blank_tokens(settings: TrainingOptions, vocabulary: int) -> AddedTokens:
    """The worst case, for planning without a tokenizer: every added token is new."""
    if settings.add_tokens is None:
        return AddedTokens(vocabulary)
    grown = vocabulary + len(read_tokens(settings.add_tokens))
    grown += -grown % VOCABULARY_MULTIPLE
    return AddedTokens(grown, range(vocabulary, grown))


def _markers(model: Pretrained, trained: Sequence[Prepared], settings: TrainingOptions) -> list[int]:
    """The markers that training would find untrained, or all that the data uses if the weights are not here."""
    used = markers_among(model, tokens_in(trained, model.vocabulary, Ranks()))
    try:
        files = TensorFiles(config_file(model.base).parent, "model")
    except UsageError:
        return used
    return untrained_markers(model, files, used, settings)


def _time_and_cost(
    data: MethodData, price: float | None, step_seconds: float, step_tokens: float, steps: int | None
) -> dict[str, Any]:
    settings = data.options
    seconds = None if steps is None else steps * step_seconds
    if seconds and data.has_reference_pass:  # a third of a step, once for each example
        epochs = 1 if settings.max_steps > 0 else max(settings.num_train_epochs, 1)
        seconds *= 1 + 1 / (3 * epochs)
    rent = (price or math.nan) * settings.nproc / 3600
    return {
        "step_seconds": step_seconds,
        "tokens_per_second": step_tokens / step_seconds,
        "seconds": seconds,
        "dollars": price and seconds and rent * seconds,
        "dollars_per_million_tokens": price and rent * step_seconds / step_tokens * 1e6,
    }
