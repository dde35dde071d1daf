"""The reference pass: scores every example that a run will meet, before training and with one model in memory."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, compress, pairwise

import numpy as np
import torch

from packtrain.batch import Example
from packtrain.config.engine import LoraOptions
from packtrain.console.progress import Bar
from packtrain.data.cache import cache_folder
from packtrain.data.corpus import Selection
from packtrain.data.store import ExampleIndex
from packtrain.engine.examples import in_groups
from packtrain.engine.policy import Policy
from packtrain.engine.second_model import check_same_images, check_same_tokens
from packtrain.errors import UsageError
from packtrain.launch.joining import require_same
from packtrain.launch.launch import first_on_each_node
from packtrain.methods.dpo.data import Preference, mismatched
from packtrain.methods.dpo.options import DpoOptions
from packtrain.methods.dpo.reference_cache import Reference, identity_of
from packtrain.methods.training import Training
from packtrain.rank_info import rank_info
from packtrain.storage.run_layout import REFERENCE
from packtrain.wording import counted

logger = logging.getLogger(__name__)

_GROUPS_AHEAD = 2  # capturing a group's CUDA graph can take longer than scoring one


def reference_for(training: Training[DpoOptions]) -> Reference:
    """Takes the scores from the run folder or the cache, and computes those that are missing."""
    run = training.run
    run.check_is_free_for([REFERENCE])
    reference = Reference(training.data.prepared)
    if run.checkpoint:
        reference.identity = run.record.get("reference_identity")  # in case the folder of the scores is damaged
        with training.ranks.together():
            reference.load(run.path / REFERENCE)
    if not run.checkpoint or any(_missing(training, reference)):
        with _reference_policy(training) as policy:
            _open_cache(training, policy, reference)
            _complete(training, policy, reference)
    run.other_weights["reference_identity"] = reference.identity
    return reference


def _open_cache(training: Training[DpoOptions], policy: Policy, reference: Reference) -> None:
    options = training.options
    identity = _shared_identity(policy)
    if reference.identity not in (None, identity):
        raise UsageError(
            f"{policy.pretrained.name} has changed since it gave {training.run.name} its reference, and that lacks "
            f"some of these examples. {_how_to_restore(training)}"
        )
    reference.identity = identity
    mismatched_length = options.max_length if options.is_unpaired else None
    with training.ranks.together():
        reference.use_cache(cache_folder(options.cache_dir) / "references", (policy.device.type, mismatched_length))


def _complete(training: Training[DpoOptions], policy: Policy, reference: Reference) -> None:
    """Scores what is missing. Later groups are queued before one is read, so that the GPU never idles."""
    most = max(training.ranks.gather(reference.num_missing))
    done = 0
    queued: list[tuple[float, list[ExampleIndex], Callable[[], list[list[float]]]]] = []

    def read_oldest() -> None:
        nonlocal done
        share_of_run, indices, wait = queued.pop(0)
        for index, values in zip(indices, wait(), strict=True):
            reference[index] = values
        done += len(set(indices))
        share = max(share_of_run, min(done / most, 1))
        bar.update(share, f"{share:.0%}  reference: {counted(done, 'example')}")

    def score_missing() -> None:
        queued.clear()  # of an attempt that ran out of memory
        for share_of_run, missing, coming in _missing(training, reference):
            begun = {index for _, indices, _ in queued for index in indices}
            try:
                if indices := [index for index in missing if index not in begun]:
                    queued.append((share_of_run, indices, start_scores(policy, indices, training.options, coming)))
            except BaseException:
                # What is computed reaches the cache, unless reading it would wait for ranks that have not failed.
                while queued and policy.ranks.size == 1:
                    read_oldest()
                raise
            if len(queued) > _GROUPS_AHEAD:
                read_oldest()
        while queued:
            read_oldest()

    everything = Selection.of_all(each.store for each in training.data.prepared)
    with Bar(quiet_seconds=2) as bar:
        training.recovery.attempt(score_missing, everything, training.run.position.step, "The reference pass", policy)
    logger.info("Reference: %s.", f"scored {counted(done, 'example')}" if done else "found in the cache")


def _how_to_restore(training: Training[DpoOptions]) -> str:
    if training.run.data_changes:
        return "Restore the model, or add --ref-model with a copy of the run's reference."
    return "Restore the model, or keep the run's length and evaluation data."


def _shared_identity(policy: Policy) -> str:
    """The policy's identity, which all nodes must agree on. Each node reads its own copy of the weights, once."""
    with first_on_each_node(policy.ranks):
        own = identity_of(policy) if rank_info().local_rank == 0 else None
    identity = policy.ranks.gather(own)[0]
    require_same(policy.ranks, {f"the weights of {policy.pretrained.name}": own or identity})
    assert identity is not None
    return identity


def _missing(
    training: Training[DpoOptions], reference: Reference
) -> Iterator[tuple[float, list[ExampleIndex], list[Example]]]:
    """Yields for each step the share of the run before it, its unscored examples, and with images the next step's.

    They are grouped as they will be trained: the same packing has the same rounding, so the first margins are 0.
    Scoring takes all ranks, and each node has a cache of its own, so what any rank lacks is missing.
    """
    ranks, plan = training.ranks, training.plan
    evaluated = ((0.0, indices) for indices in in_groups(training.data.evaluation))
    steps = ((step / plan.total, plan[step].indices) for step in range(training.run.position.step + 1, plan.total + 1))
    groups = chain(((share, list(indices)) for share, indices in chain(evaluated, steps)), [(1.0, [])])

    def is_unscored(index: ExampleIndex) -> bool:
        return bool(np.isnan(reference[index]).any())

    for number, ((share, group), (_, following)) in enumerate(pairwise(groups)):
        if number % 1024 == 0 and not any(ranks.gather(reference.num_missing)):
            return
        anywhere = np.any(ranks.gather(list(map(is_unscored, group))), axis=0)
        if missing := list(compress(group, anywhere)):
            coming = filter(is_unscored, following) if training.data.images else ()
            yield share, missing, [Preference.at(index).example for index in coming]


def start_scores(
    policy: Policy, indices: Sequence[ExampleIndex], options: DpoOptions, coming: Sequence[Example] = ()
) -> Callable[[], list[list[float]]]:
    preferences = list(map(Preference.at, indices))
    own = policy.start_logprobs([each.example for each in preferences], split=False, coming=coming)
    others = None
    if options.is_unpaired:
        assert options.max_length is not None
        swapped = [mismatched(*index, options.max_length) for index in indices]
        others = policy.start_logprobs(swapped, split=True, coming=coming)

    def finish() -> list[list[float]]:
        parts: Sequence[Sequence[torch.Tensor]]
        if others is not None:
            parts = list(zip(own(), others(), strict=True))
        else:
            parts = [logprobs.split(list(each.tokens)) for logprobs, each in zip(own(), preferences, strict=True)]
        sums = [[part.double().sum().item() for part in both] for both in parts]
        if not np.isfinite(sums).all():
            name = policy.pretrained.name
            raise UsageError(f"{name} gives log-probabilities that are not finite. Check its weights.")
        return sums

    return finish


@contextmanager
def _reference_policy(training: Training[DpoOptions]) -> Iterator[Policy]:
    """A new run's own model is its reference. Any other is loaded before the trained one is, and freed again."""
    options = training.options
    if options.ref_model is None and not training.run.checkpoint:
        yield training.engine
        return
    changes = {} if options.ref_model is None else dict(LoraOptions()) | {"router_aux_loss_coef": None}
    with training.ranks.together():
        try:
            policy = training.frozen_policy(options.ref_model or options.model, **changes)
        except UsageError as error:
            if not training.run.checkpoint:
                raise
            raise UsageError(
                f"{training.run.name} needs its reference to score new examples. {error} {_how_to_restore(training)}"
            ) from error
    policy.use(training.engine.memory_config)
    check_same_tokens(training.engine, policy.pretrained, "--ref-model")
    if training.data.images:
        check_same_images(training.engine, policy.pretrained, "--ref-model")
    yield policy
    policy.unload()
