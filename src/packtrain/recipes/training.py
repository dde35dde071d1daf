"""What every training command does around its own data and objective."""

import logging
import math
import os
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from packtrain.config.engine import EngineOptions
from packtrain.config.training import DEFAULT_BATCH_SIZE, RunOptions, TrainingOptions
from packtrain.data.cache import cache_folder
from packtrain.data.corpus import Corpus, Selection, prepare_all, summary_of
from packtrain.data.demand import Demand
from packtrain.data.preparation import Labels
from packtrain.data.sources import open_sources
from packtrain.data.steps import StepPlan
from packtrain.data.store import Place
from packtrain.memory.observer import Observer
from packtrain.parallel import restarts
from packtrain.parallel.joining import agreed_settings, joined
from packtrain.parallel.launch import first_on_each_node, launch_if_asked
from packtrain.parsing import parse, subset
from packtrain.tensor_files import TensorFiles
from packtrain.train.engine import Engine
from packtrain.train.feeding import Lessons
from packtrain.train.fitting import Fitting
from packtrain.train.loop import Job, train
from packtrain.train.placement import device_name, dtype_name
from packtrain.train.recovery import Recovery
from packtrain.train.run import RunFolder, warn_if_overtaken
from packtrain.train.trackers import check_trackers

logger = logging.getLogger(__name__)

Location = str | os.PathLike[str]
Data = Location | Iterable[Mapping[str, Any]]
Settings = TypeVar("Settings", bound=TrainingOptions)


class Training(Generic[Settings]):
    """Four stages, from the cheapest checks to the dearest. Only the last writes to the run folder."""

    def __init__(self, method: str, schema: type[Settings], named: Sequence[Any], options: Mapping[str, Any]) -> None:
        """Reads the options. `named` are the model, the data and the output folder, or None."""
        keys = "model", "data", "output_dir"
        given = {key: value for key, value in zip(keys, named, strict=True) if value is not None} | dict(options)
        self._notes = restarts.notes()
        given |= {"resume": True} if self._notes else {}
        where = parse(RunOptions, {key: given[key] for key in ("output_dir", "resume") if key in given})
        self.run = RunFolder(where.output_dir, method, resume=where.resume)
        self.settings = parse(schema, self.run.with_stored(given))
        check_trackers(self.settings.report_to)
        self._method, self._given = method, given

    def launch(self) -> dict[str, float | None] | None:
        """The last step's metrics if other processes did the training, or None if this one is to."""
        return launch_if_asked(self._method, self._given, self.settings)

    def __enter__(self) -> Self:
        """Joins the other ranks, finds the checkpoint to resume from, and reads the first rows."""
        with ExitStack() as stack:
            self.ranks = stack.enter_context(joined(self.settings))
            stack.enter_context(self.run.opened(self.ranks, cache_folder(self.settings.cache_dir)))
            with first_on_each_node(self.ranks):
                self.sources, self._eval_sources = open_sources(self.settings, self.settings.eval_data)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)

    def prepare(self, *, per_token: bool, labels: Labels = "drop false") -> None:
        """Tokenises the data, and plans the steps and the memory, for an objective that may be `per_token`."""
        settings, loading = self.settings, self.run.for_loading(self.settings)
        with self.ranks.together():
            warn_if_overtaken(loading.model)
            self.engine = engine = Engine(loading.model, ranks=self.ranks, **subset(loading, EngineOptions))
            engine.check_trainable()
        engine.encoder.today = self.run.started.date()
        with first_on_each_node(self.ranks):
            trained = prepare_all(self.sources, engine.encoder, settings, labels=labels)
            corpus = Corpus(trained, settings.seed, settings.data_weights, settings.eval_fraction)
            evaluated = prepare_all(self._eval_sources, engine.encoder, settings, labels=labels)
        self.evaluation = corpus.held_out or Selection.of_all(each.store for each in evaluated)
        self.prepared, self.plan, self._summary = (
            [*trained, *evaluated],
            StepPlan(corpus, settings),
            summary_of(trained),
        )
        engine.stop_tokens.update(self._summary["stop_tokens"])
        resolved = {
            "dtype": dtype_name(engine.dtype),
            "max_length": engine.encoder.max_length,
            "batch_size": None if settings.batch_tokens else settings.batch_size or DEFAULT_BATCH_SIZE,
        }
        self.settings = agreed_settings(self.ranks, settings.model_copy(update=resolved), self.prepared)
        with self.ranks.together():
            self.run.check_continues(self.settings, self._summary, self.plan.total)
            if (source := engine.pretrained).adapter is not None or settings.lora_r is not None:
                self.run.check_base(source.base, source.base_fingerprint)
        if settings.warmup_steps >= self.plan.total:
            logger.warning(
                "The warm-up of %d steps outlasts the run, so --learning-rate is never reached.", settings.warmup_steps
            )
        self._fit(partial(Demand.of_run, self.plan, self.evaluation, engine.encoder.max_length, per_token=per_token))

    def _fit(self, demand: Callable[[], Demand]) -> None:
        ref_model = None if self.run.checkpoint else getattr(self.settings, "ref_model", None)
        fitting = Fitting(self.engine, demand, ref_model)
        self._estimate = fitting.choose()
        observer = Observer(self.engine.device, keeps_history=self.settings.memory_snapshot)
        self._stack.enter_context(observer.watching())
        self.recovery = Recovery(fitting, observer, self.run, self._name_of)
        self.recovery.take_up(self._notes)

    def _name_of(self, place: Place) -> str:
        store, index = place
        source = next(each.name for each in self.prepared if each.store is store)
        return f"row {store.row_of(index) + 1} of {source}, with {store.sizes(index):,} tokens"

    def train(self, lessons: Lessons, save_reference: Callable[[Path], None] | None = None) -> dict[str, float | None]:
        """`save_reference` fills a folder of the run before the first step."""
        engine, run, settings, steps = self.engine, self.run, self.settings, self.plan.total
        engine.prepare()
        if run.checkpoint:
            with self.ranks.together():
                stored = TensorFiles(run.checkpoint, "optimizer")
                engine.optimizer.load(stored, run.position.updates, str(run.checkpoint))
            logger.info("Resuming after step %d.", run.position.step)
        shapes = self.ranks.gather({segment.name: segment.shape for segment in engine.gradients.segments})
        size, place = sum(map(math.prod, ChainMap(*shapes).values())), device_name(engine.device)
        logger.info("Training %s parameters for %d steps in %s on the %s.", f"{size:,}", steps, settings.dtype, place)
        planned = self._estimate and {"peak_bytes": self._estimate.peak_bytes, "parts": self._estimate.parts}
        run.begin(settings, self._summary, steps, device=place, plan=planned and planned | engine.setup._asdict())
        return train(Job(engine, self.recovery, lessons, self.plan, self.evaluation, settings, save_reference), run)
