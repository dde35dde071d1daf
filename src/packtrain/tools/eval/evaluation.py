"""Evaluates models one after another, each as the training command for its kind of model and of data would."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from packtrain.config.engine import EngineOptions
from packtrain.config.parsing import narrowed
from packtrain.config.training import TrainingOptions
from packtrain.data.corpus import HELD_OUT_SEED, Selection, held_out_of, summary_of
from packtrain.data.label_counts import count_labels
from packtrain.data.sources import ScoredSource, Source, open_sources
from packtrain.data.store import ExampleIndex
from packtrain.engine.examples import in_groups
from packtrain.engine.origin import record_beside, settings_beside
from packtrain.engine.policy import Policy
from packtrain.engine.second_model import check_same_images, check_same_tokens, frozen_options
from packtrain.errors import UsageError
from packtrain.methods.classify.data import LabelledData
from packtrain.methods.classify.labels import targets_for
from packtrain.methods.classify.method import labelled_batch
from packtrain.methods.classify.options import ClassifyOptions
from packtrain.methods.counting import counted_and_logged
from packtrain.methods.data import MethodData
from packtrain.methods.distill.data import Answers
from packtrain.methods.distill.method import Distill, TaughtBatches
from packtrain.methods.distill.options import DistillOptions
from packtrain.methods.dpo.data import PreferenceData
from packtrain.methods.dpo.method import PreferenceBatches
from packtrain.methods.dpo.options import DpoOptions
from packtrain.methods.dpo.reference_pass import start_scores
from packtrain.methods.evaluation.evaluator import Evaluation, Evaluator
from packtrain.methods.evaluation.replies import Replies
from packtrain.methods.evaluation.rows import EvaluatedRows
from packtrain.methods.reward.data import PairData
from packtrain.methods.reward.method import pair_batch
from packtrain.methods.reward.options import RewardModelOptions
from packtrain.methods.rl.options import GrpoOptions
from packtrain.methods.rl.rewards.scoring import Rewards, TrainerState
from packtrain.methods.sampled import PromptData
from packtrain.methods.sft.method import SftData, answer_batch
from packtrain.methods.sft.options import SftOptions
from packtrain.tools.eval.options import EvalCommandOptions
from packtrain.trainer.method import LossBatch
from packtrain.trainer.run_dir.run import held_out_seed_in

logger = logging.getLogger(__name__)

AnyOptions = TypeVar("AnyOptions", bound=TrainingOptions)


class Result(NamedTuple):
    model: str
    evaluation: Evaluation
    rows: dict[str, Any]  # `EvaluatedRows.summary`


def evaluate(options: EvalCommandOptions) -> Iterator[Result]:
    """Every model is opened first, so that a mistake in the last does not wait for the others."""
    for_replies = _as(GrpoOptions, options, num_generations=1, max_completion_length=options.max_new_tokens)
    prompts = PromptData(for_replies)
    with closing(toolbox := prompts.toolbox):
        make_rewards = partial(Rewards, for_replies, toolbox.loader, toolbox.loop)
        make_rewards()
        policies = [Policy(name, narrowed(options, EngineOptions)) for name in options.model]
        for policy in policies:
            _check_kind(policy, policies[0], options)
            _warn_if_not_held_out(Path(policy.pretrained.name), options.eval_fraction)
        data, sources = _open(options, prompts, is_classifier=policies[0].pretrained.classes is not None)
        for policy in policies:
            data.check_model(policy)
        for name in options.model:
            policy = policies.pop(0)
            rows = _tokenised(data, sources, policy, options)
            loss_batch = _loss_batch(data, policy, rows)
            replies = None
            if options.has_rewards:
                replies = Replies(policy, toolbox, make_rewards(), for_replies, data.prompts_of(rows, policy.encoder))
            logger.info("Evaluating %s.", name)
            evaluation = Evaluator(policy, loss_batch, replies)(rows, TrainerState(0, 0, 0.0), with_errors=True)
            del loss_batch, replies  # whose teacher, sampler and reward models hold memory
            policy.unload()
            yield Result(name, evaluation, rows.summary)


def _as(schema: type[AnyOptions], options: EvalCommandOptions, **changes: Any) -> AnyOptions:
    """A training command's options for the same evaluation. They decide which split of a dataset is the usual one."""
    if not options.eval_fraction:
        changes |= {"data": None, "eval_data": options.data}
    return narrowed(options, schema, **changes)


def _check_kind(policy: Policy, first: Policy, options: EvalCommandOptions) -> None:
    model = policy.pretrained
    model.require("eval", "causal", "classifier", "seq2seq")
    if options.has_rewards:
        model.require("--reward", "causal", "seq2seq")
    if options.teacher_model is not None:
        model.require("--teacher-model", "causal")
    if (model.classes is None) != (first.pretrained.classes is None):
        raise UsageError(f"Only one of {first.pretrained.name} and {model.name} is a classifier. Evaluate them apart.")


def _warn_if_not_held_out(model: Path, fraction: float) -> None:
    if not (fraction and (settings := settings_beside(model))):
        return
    if (settings.get("eval_fraction") or 0) < fraction or held_out_seed_in(record_beside(model)) != HELD_OUT_SEED:
        logger.warning(
            "The run of %s did not hold out the rows of --eval-fraction %g. It may have trained on them.",
            *(model, fraction),
        )


def _open(options: EvalCommandOptions, prompts: PromptData, *, is_classifier: bool) -> tuple[MethodData, list[Source]]:
    """The sources, and the method's way of reading them. With a reward, rows need no answers."""
    if options.teacher_model is not None:
        beta = options.beta if "beta" in options.model_fields_set else 1.0
        own = {"beta": beta, "temperature": options.temperature or 1.0, "max_completion_length": options.max_new_tokens}
        taught = Distill.data_for(_as(DistillOptions, options, **own))
        taught.toolbox = prompts.toolbox
        trained, evaluated = taught.open()
        for source in evaluated if options.lmbda < 1 else ():
            taught.check_format(source)
        return taught, trained + evaluated
    if prompts.toolbox.is_empty:
        try:
            return _with_answers(options, is_classifier=is_classifier)
        except UsageError as error:
            if not options.has_rewards:
                raise
            reason = error
    trained, evaluated = prompts.open()  # which raises the same error, unless that was about the answers
    if prompts.toolbox.is_empty:
        logger.info("Only the rewards are evaluated, and no loss. %s", reason)
    return prompts, trained + evaluated


def _with_answers(options: EvalCommandOptions, *, is_classifier: bool) -> tuple[MethodData, list[Source]]:
    plain = _as(SftOptions, options)
    kind = ScoredSource if is_classifier else Source
    trained, evaluated = open_sources(plain, plain.eval_data, kind=kind, rereads=True)
    sources = trained + evaluated
    first = sources[0]
    if options.has_rewards:  # an answer column may hold anything that a reward can read, such as a list
        first.format.read(first.sample[0])
    data: MethodData
    if is_classifier and first.format.kind == "pairs":
        data = PairData(_as(RewardModelOptions, options))
    elif is_classifier:
        if first.format.kind != "texts":
            raise UsageError(f"{first.name} holds {first.format.name}. Give a classifier labelled texts, or pairs.")
        return LabelledData(_as(ClassifyOptions, options)), sources
    elif first.format.kind == "pairs" or options.is_unpaired:
        if options.needs_reference and options.ref_model is None:
            raise UsageError(
                f"The loss of {first.name} is relative to a reference. Add --ref-model with the model that training "
                "started from, and any other --loss-type or --beta."
            )
        data = PreferenceData(_as(DpoOptions, options))
    else:
        first.require("eval without --reward", "answers")
        data = SftData(plain)
    for source in sources:
        data.check_format(source)
    return data, sources


def _tokenised(data: MethodData, sources: list[Source], policy: Policy, options: EvalCommandOptions) -> EvaluatedRows:
    model = policy.pretrained
    model.require(f"eval on {sources[0].format.name}", *(("causal", "seq2seq") if options.has_rewards else data.kinds))
    if isinstance(data, LabelledData) and model.classes:
        data.targets = targets_for(count_labels(sources, data.options), model.classes)
    if isinstance(data, PairData) and model.classes and len(model.classes.names) > 1:
        raise UsageError(f"{model.name} has several labels, and pairs need one score. Give it labelled texts.")
    prepared = counted_and_logged(data.prepare(sources, policy.encoder), model.capabilities().shares_up_to)
    data.prepared, summary = prepared, summary_of(prepared)
    policy.stops.update(summary["stop_tokens"], summary["stop_texts"])
    selection = Selection.of_all(each.store for each in prepared)
    if options.eval_fraction:
        selection = Selection((each.store, held_out_of(each, options.eval_fraction)) for each in prepared)
    return EvaluatedRows.of(selection, list(zip(sources, prepared, strict=True)))


def _loss_batch(data: MethodData, policy: Policy, rows: EvaluatedRows) -> Callable[[Selection], LossBatch] | None:
    match data:
        case SftData():
            return answer_batch
        case Answers():
            return TaughtBatches(policy, data, data.options)
        case PairData():
            return partial(pair_batch, data)
        case LabelledData():
            return partial(labelled_batch, data.targets.classes)
        case PreferenceData():
            options = data.options.model_copy(update={"max_length": policy.encoder.max_length})
            return PreferenceBatches(
                policy, options, _reference_scores(policy, options, rows.selection, bool(data.images))
            )
    return None


def _reference_scores(
    policy: Policy, options: DpoOptions, selection: Selection, has_images: bool
) -> Callable[[ExampleIndex], Sequence[float]] | None:
    """The reference is freed before the evaluated model is loaded."""
    if options.ref_model is None:
        return None
    reference = Policy(options.ref_model, frozen_options(policy.options, load_in_4bit=policy.options.load_in_4bit))
    check_same_tokens(policy, reference.pretrained, "--ref-model")
    if has_images:
        check_same_images(policy, reference.pretrained, "--ref-model")
    scores: dict[ExampleIndex, Sequence[float]] = {}
    for group in in_groups(selection):
        scores |= zip(group, start_scores(reference, group, options)(), strict=True)
    reference.unload()
    return scores.__getitem__
