"""Supervised fine-tuning, and on plain text continued pretraining."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from packtrain.config import EngineOptions, RunOptions, SftOptions, parse, subset
from packtrain.data.corpus import Corpus, prepare_all, summary_of
from packtrain.data.sources import open_sources
from packtrain.data.steps import DEFAULT_BATCH_SIZE, StepPlan
from packtrain.errors import UsageError
from packtrain.objectives.likelihood import CROSS_ENTROPY
from packtrain.train.checkpoints import naming_the_checkpoint_before, restore_optimizer
from packtrain.train.engine import Engine
from packtrain.train.loop import Job, train
from packtrain.train.placement import device_name, dtype_name
from packtrain.train.run import RunFolder

logger = logging.getLogger(__name__)

Location = str | os.PathLike[str]
Data = Location | Iterable[Mapping[str, Any]]


def sft(
    model: Location | None = None,
    data: Data | Sequence[Data] | None = None,
    output_dir: Location | None = None,
    **options: Any,
) -> dict[str, float | None]:
    """Fine-tunes `model` on `data` into `output_dir`, and returns the last step's metrics.

    Takes the options of `packtrain sft`. A source may also be an iterable of dicts or a `datasets.Dataset`.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UsageError("sft trains in one process, and this is one of several. Start it without torchrun.")
    named = {"model": model, "data": data, "output_dir": output_dir}
    given = {key: value for key, value in named.items() if value is not None} | options
    where = parse(RunOptions, {key: given[key] for key in ("output_dir", "resume") if key in given})
    run = RunFolder(where.output_dir, "sft", resume=where.resume)
    settings = parse(SftOptions, run.with_stored(given))

    sources, eval_sources = open_sources(settings, settings.eval_data)
    sources[0].require("sft", "answers")
    loading = run.for_loading(settings)
    engine = Engine(loading.model, **subset(loading, EngineOptions))
    engine.check_trainable()
    engine.encoder.today = run.started.date()
    prepared = prepare_all(sources, engine.encoder, settings)
    corpus = Corpus(prepared, settings.seed, settings.data_weights, settings.eval_fraction)
    eval_sets = corpus.held_out or [each.store for each in prepare_all(eval_sources, engine.encoder, settings)]
    plan, summary = StepPlan(corpus, settings), summary_of(prepared)
    engine.stop_tokens.update(summary["stop_tokens"])

    resolved = {
        "dtype": dtype_name(engine.dtype),
        "max_length": engine.encoder.max_length,
        "micro_batch_tokens": engine.micro_batch_tokens,
        "batch_size": None if settings.batch_tokens else settings.batch_size or DEFAULT_BATCH_SIZE,
    }
    settings = settings.model_copy(update=resolved)
    run.check_continues(settings, summary, plan.total)
    with naming_the_checkpoint_before(run.checkpoint):
        engine.prepare()
        if run.checkpoint:
            restore_optimizer(run.checkpoint, engine, run.position)
            logger.info("Resuming after step %d.", run.position.step)
    if settings.warmup_steps >= plan.total:
        logger.warning(
            "The warm-up of %d steps outlasts the run, so --learning-rate is never reached.", settings.warmup_steps
        )
    trained, place = sum(segment.weights.numel() for segment in engine.gradients.segments), device_name(engine.device)
    logger.info(
        "Training %s parameters for %d steps in %s on the %s.", f"{trained:,}", plan.total, settings.dtype, place
    )
    with run.claim(settings, summary, plan.total, place):
        return train(Job(engine, CROSS_ENTROPY, plan, eval_sets, settings), run)
