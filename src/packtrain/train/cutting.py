"""A call's examples as this rank's micro-batches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from packtrain.batch import Batch, Example
from packtrain.data.packing import Tree, collate, pack
from packtrain.models.causal import CausalModel
from packtrain.parallel.pipeline import micro_batch_limit
from packtrain.parallel.ranks import Ranks
from packtrain.phases import phase

_KEYS_FOR_EACH_HIDDEN_UNIT = 3  # cost as much as a token's products; 6 by the arithmetic, but attention runs slower


def micro_batches(
    examples: Sequence[Example], model: CausalModel, ranks: Ranks, most_tokens: int, temperature: float, *, split: bool
) -> tuple[Iterator[Batch], int]:
    """Made one at a time, on the model's device. All ranks get the same number, and a pipeline enough to fill it.

    Also returns the tokens in the fullest on any rank, without filler.
    """
    most_tokens = micro_batch_limit(most_tokens, sum(example.num_tokens for example in examples), ranks.grid)
    keys = _KEYS_FOR_EACH_HIDDEN_UNIT * getattr(model.config.get_text_config(), "hidden_size", 1024)
    plans = pack(examples, most_tokens, split=split, ranks=ranks.data.size, keys_worth_a_token=keys)
    sizes = (sum(tree.example.num_tokens for tree in trees) for plan in plans for trees in plan)
    batches = (replace(batch, temperature=temperature) for batch in _collated(plans, model, ranks))
    return batches, max(sizes, default=0)


def _collated(plans: list[list[list[Tree]]], model: CausalModel, ranks: Ranks) -> Iterator[Batch]:
    data, stages, device = ranks.data, ranks.stages.size, model.device
    for number in range(max(len(plans[0]), stages) if plans[0] else 0):
        with phase("batch"):
            beside = [plan[number] if number < len(plan) else [] for plan in plans]
            runs = (sum(run.length > 0 for tree in trees for run in tree.example.runs) for trees in beside)
            batch = collate(beside[data.rank], model.token_multiple, max(runs) if model.needs_equal_runs else 0)
            batch = batch.to(device)
        yield batch
