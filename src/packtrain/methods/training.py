"""What every training command does before the loop: options, ranks, data, the plan, and a resumed run's checks."""

import logging
import math
import os
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

from packtrain.config.data import TEMPLATE_OPTIONS
from packtrain.config.engine import EngineOptions
from packtrain.config.parsing import applicable, keys_of, narrowed, parse, refuse_unknown
from packtrain.config.training import RunOptions, TrainingOptions
from packtrain.data.cache import cache_folder
from packtrain.data.corpus import summary_of
from packtrain.data.store import ExampleIndex
from packtrain.engine.device import device_name, dtype_name
from packtrain.engine.engine import Engine
from packtrain.engine.markers import markers_to_train, tokens_in
from packtrain.engine.model_choice import model_in, open_model
from packtrain.engine.policy import ModelSource, Policy
from packtrain.errors import UsageError, quoted
from packtrain.launch import restarts
from packtrain.launch.joining import agreed_settings, joined, layouts_for
from packtrain.launch.launch import first_on_each_node, launch_if_asked
from packtrain.methods.counting import recounted
from packtrain.methods.data import MethodData
from packtrain.methods.evaluation.in_training import RunEvaluations, eval_rewards
from packtrain.methods.registry import METHODS
from packtrain.planner.oom_report import Observer
from packtrain.rank_info import rank_info
from packtrain.storage.tensor_files import TensorFiles
from packtrain.trainer.autoconfig import AutoConfigurator
from packtrain.trainer.callback import Callback
from packtrain.trainer.checkpoint.disk_space import check_disk_space
from packtrain.trainer.logging.metrics import last_metrics
from packtrain.trainer.logging.trackers import check_trackers
from packtrain.trainer.loop import lacks_evaluation, run_steps
from packtrain.trainer.method import Method
from packtrain.trainer.recovery import Recovery
from packtrain.trainer.run_dir import resume
from packtrain.trainer.run_dir.data_changes import never_trained
from packtrain.trainer.run_dir.run import RunFolder
from packtrain.wording import counted

logger = logging.getLogger(__name__)

Metrics = dict[str, float | None]
Location = str | os.PathLike[str]
AnyOptions = TypeVar("AnyOptions", bound=TrainingOptions)


def train(
    name: str, given: Mapping[str, Any], parsed: TrainingOptions | None = None, callback: Callback | None = None
) -> Metrics:
    """Runs a registered method with the options that the user has `given`, which may be `parsed` already."""
    training = Training(name, given, parsed, callback)
    with closing(training.data.toolbox):
        return METHODS[name].load().train(training)


@cache
def python_function(name: str) -> Callable[..., Metrics]:
    """Makes `packtrain.sft` and its like."""

    def function(
        model: Location | None = None,
        data: Location | Iterable[Any] | None = None,
        output_dir: Location | None = None,
        *,
        callback: Callback | None = None,
        **options: Any,
    ) -> Metrics:
        if callback is not None and not callable(callback):
            raise UsageError(f"callback cannot be {quoted(callback)}. Give one function that takes a step's metrics.")
        named = {"model": model, "data": data, "output_dir": output_dir}
        given = {key: value for key, value in named.items() if value is not None} | options
        return train(name, given, callback=callback)

    function.__module__ = "packtrain"
    function.__name__ = function.__qualname__ = name
    function.__doc__ = (
        f"{METHODS[name].summary}\n\nTakes the options of `packtrain {name}`, and returns the last step's metrics. A "
        "source of data may also be an iterable of dicts or a `datasets.Dataset`. `callback` is given each step's "
        "metrics, and ends the run by returning True."
    )
    return function


class TrainingMethod(Method):
    """What the registry names. It is made once the data is tokenised and the steps are planned."""

    data_class: ClassVar[type[MethodData]] = MethodData

    def __init__(self, training: "Training[Any]") -> None:
        self.engine = training.engine
        self.options = training.options
        self.run = training.run

    @classmethod
    def data_for(cls, options: Any) -> MethodData:
        return cls.data_class(options)

    @classmethod
    def train(cls, training: "Training[Any]") -> Metrics:
        """A method overrides this to do something before the data is read."""
        return training.complete(cls)


class Training(Generic[AnyOptions]):
    """One run. It makes the cheapest checks first, and writes to the run folder only when all have passed."""

    def __init__(
        self, name: str, given: Mapping[str, Any], parsed: AnyOptions | None, callback: Callback | None = None
    ) -> None:
        self._callback = callback
        self._name = name
        self._given = given
        schema = cast(type[AnyOptions], METHODS[name].options)
        refuse_unknown(given, keys_of(schema))  # first, since a missing option may be among them
        self._notes = restarts.notes()
        where = parsed or parse(RunOptions, {key: given[key] for key in ("output_dir", "resume") if key in given})
        self.run = RunFolder(where.output_dir, name, resume=where.resume or bool(self._notes))
        if where.resume and not parsed:
            given = applicable(resume.with_stored(self.run, given), schema)
        self.options = parsed or parse(schema, given)
        self.run.check_apart_from_data(self.options)
        check_trackers(self.options.report_to)
        self.data = METHODS[name].load().data_for(self.options)

    def complete(self, make_method: Callable[[Self], Method]) -> Metrics:
        """Trains to the end, and returns the last step's metrics."""
        self._eval_rewards = eval_rewards(self.options, self.data)
        given = {**self._given, "callback": self._callback}
        if (metrics := launch_if_asked(self._name, given, self.options)) is not None:
            return metrics  # other processes did the training
        with ExitStack() as self._stack:
            self.ranks = self._stack.enter_context(joined(self.options))
            self._stack.enter_context(self.run.opened(self.ranks, cache_folder(self.options.cache_dir)))
            self._read_data()
            self._plan_steps()
            if (metrics := self._metrics_if_finished()) is not None:
                return metrics
            self._fit_memory()
            return self._train(make_method(self))

    def frozen_policy(self, model: ModelSource, **changes: Any) -> Policy:
        """A second model on the run's ranks, such as a reference, with the run's options but for `changes`."""
        changes |= dict.fromkeys(TEMPLATE_OPTIONS)  # it is given tokens, and renders no chat
        policy = Policy(model, narrowed(self.options, EngineOptions, **changes), self.ranks)
        if self.engine.pretrained.rounds_only_linears and policy.pretrained.adapter is None:  # rounded as the policy is
            policy.pretrained = replace(policy.pretrained, rounds_only_linears=policy.options.load_in_4bit is True)
        return policy

    def _read_data(self) -> None:
        """Opens the model, without its weights, and tokenises the data."""
        loading = resume.for_loading(self.run, self.options)
        with first_on_each_node(self.ranks):
            sources, eval_sources = self.data.open()
        with self.ranks.together():
            source = open_model(loading.model, loading, is_checked=self.run.checkpoint is not None)
            source.require(self._name, *self.data.kinds)
            source = self.data.model_to_train(source)
            self.engine = engine = Engine(source, ranks=self.ranks, parsed=narrowed(loading, EngineOptions))
            self._stack.push(lambda failure, *_: engine.close(wait=failure is None))
            engine.check_trainable()
            self.data.check_model(engine)
        if self.run.checkpoint is None:  # if --model is an unfinished run, record the checkpoint that was chosen
            self.options = self.options.model_copy(update={"model": source.name})
        self.run.check_is_free_for(source.files)
        engine.encoder.today = self.run.started.date()
        shares_up_to = source.capabilities(self.options.router_aux_loss_coef).shares_up_to
        with first_on_each_node(self.ranks):
            self.data.load(sources, eval_sources, engine.encoder, shares_up_to, self.run.held_out_seed)
        self._summary = summary_of(self.data.trained)
        engine.stops.update(self._summary["stop_tokens"], self._summary["stop_texts"])

    def _plan_steps(self) -> None:
        """Plans the steps, resolves the options' defaults, and checks that a resumed run is the same run."""
        options, engine, data = self.options, self.engine, self.data
        resume.note_data_change(self.run, options, self._summary)
        self.plan = data.steps(resume.kept_length(self.run, options))
        resolved = {"dtype": dtype_name(engine.dtype), "max_length": data.max_length, "batch_size": data.batch_size}
        resolved |= options.criterion
        if data.reference_model is None:  # which goes by its own record, unless the flag is given
            resolved["load_in_4bit"] = engine.options.load_in_4bit
        self.options = agreed_settings(self.ranks, options.model_copy(update=resolved), data.prepared)
        source = engine.pretrained
        is_adapter = source.adapter is not None or options.lora_r is not None
        with self.ranks.together():
            resume.check_continues(self.run, self.options, self._given, self._summary, self.plan.total)
            if is_adapter:
                resume.check_unchanged(self.run, "base", source)
        if (held_out := data.corpus.held_out) and (changes := self.run.data_changes):
            seed = self.run.held_out_seed
            data.evaluation = never_trained(held_out, data.trained, changes, options.eval_fraction, seed)
        self._evaluated = data.evaluated_rows.summary
        resume.check_comparable(self.run, self.options, self._evaluated["fingerprint"])
        stop_stands = partial(resume.early_stop_stands, self.run, self.options, self.plan.total, self._callback)
        if self.run.early_stop and not self.ranks.on_first(stop_stands):
            self.run.early_stop = None
        engine.markers = []  # a checkpoint has its rows, and the optimizer's state for just those
        if is_adapter and not self.run.checkpoint:
            used = tokens_in(data.trained, source.vocabulary, self.ranks)
            engine.markers = markers_to_train(source, engine.options, self.ranks, used)
        if options.warmup_steps >= self.plan.total:
            warm_up = counted(int(options.warmup_steps), "step")
            logger.warning("The warm-up of %s outlasts the run, so --learning-rate is never reached.", warm_up)

    def _metrics_if_finished(self) -> Metrics | None:
        """The last step's metrics, if the run has its final model and no evaluation to make up."""
        run, steps = self.run, self.run.last_step(self.plan.total)
        if not run.has_finished_at(steps):
            return None
        metrics = self.ranks.on_first(lambda: last_metrics(run.path, steps))
        if self.data.evaluation and run.position.step == steps and lacks_evaluation(metrics, steps):
            return None
        logger.info("%s has finished at step %d, so there is nothing to do.", run.name, steps)
        if run.early_stop and run.early_stop.cause == "early_stopping":
            logger.info("It stopped early. To go on, raise --early-stopping-patience.")
        return metrics

    def _fit_memory(self) -> None:
        """Chooses the layout and the memory settings, and sets up the recovery from running out of memory."""
        reference = None if self.run.checkpoint else self.data.reference_model
        reference = reference and model_in(reference, read_weights=False)
        source = self.engine.pretrained
        frozen = partial(self.data.frozen_models, source)
        autoconfig = AutoConfigurator(self.engine, partial(self.data.workload, self.plan), reference, frozen)
        layouts = layouts_for(self.options, self.ranks.size, rank_info().node_size)
        self.options = self.options.model_copy(update={"sharding": autoconfig.choose_layout(layouts)})
        self._estimate = autoconfig.choose()
        observer = Observer(self.engine.device, keeps_history=self.options.memory_snapshot)
        self._stack.enter_context(observer.watching())
        self.recovery = Recovery(autoconfig, observer, self.run, self.data.example_at, self._name_of)
        self.recovery.take_up(self._notes)

    def _name_of(self, example: ExampleIndex) -> str:
        store, index = example
        source = next(each.name for each in self.data.prepared if each.store is store)
        return f"row {store.row_of(index) + 1} of {source}, with {store.sizes(index):,} tokens"

    def _train(self, method: Method) -> Metrics:
        engine, run, options = self.engine, self.run, self.options
        steps = self.plan.total
        if run.checkpoint:
            with self.ranks.together():
                stored = TensorFiles(run.checkpoint, "optimizer")
                if engine.pretrained.adapter is not None:
                    engine.pretrained.adapter.rename_tensors(stored)
                engine.optimizer.load(stored, run.position.updates, str(run.checkpoint))
            logger.info("Resuming after step %d.", run.position.step)
        engine.prepare()
        if self.data.images:  # now, since a resumed run deletes the checkpoint that holds it
            with self.ranks.together():
                engine.model.load_vision_tower()
        if options.vision_tower != "frozen" and not any(each.store.has_images for each in self.data.trained):
            logger.warning("The training data has no images, so the vision tower gets no gradient.")
        check_disk_space(engine, run, options, steps)
        evaluate = None
        if self.data.evaluation:
            evaluate = RunEvaluations(method, self.data, self._eval_rewards, self.plan, self.recovery)
            evaluate.check(options.metric_for_best_model, run.position.step)
        shares_up_to = engine.model.capabilities.shares_up_to
        if shares_up_to != self.data.shares_up_to:  # the checks on loading know better than the config
            self._summary = summary_of([recounted(each, shares_up_to) for each in self.data.tokenised])
        shapes = self.ranks.gather({part.name: part.shape for part in engine.gradients.slices})
        size = sum(map(math.prod, ChainMap(*shapes).values()))
        device = device_name(engine.device)
        length = counted(steps, "step")
        logger.info("Training %s parameters for %s in %s on the %s.", f"{size:,}", length, options.dtype, device)
        planned = None
        if estimate := self._estimate:
            planned = {"peak_bytes": estimate.peak_bytes, "parts": estimate.parts, **engine.memory_config._asdict()}
        facts: dict[str, Any] = {"device": device, "plan": planned}
        if evaluate or options.criterion:
            contest = {"compared_after": run.compared_after, "earlier_bests": run.earlier_bests}
            facts["evaluation"] = self._evaluated | contest
        run.begin(options, self._summary, steps, **facts)
        return run_steps(engine, method, self.plan, evaluate, self.recovery, run, options, self._callback)
