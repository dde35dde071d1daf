"""Counts the data's tokens as a given model will compute them.

Tokenised data is counted with every common prefix shared, and steps are cut by those counts whatever the model. A model
that cannot share a prefix computes each sequence whole, so what is reported and planned is counted again here.
"""

import math
from collections.abc import Sequence

from packtrain.batch import Example
from packtrain.data.preparation import Prepared
from packtrain.data.statistics import DataStatistics, log_counts
from packtrain.data.tokenize.encoding import Encoded
from packtrain.data.workload import BatchWorkload, Trees, Workload


def as_computed(example: Example, shares_up_to: int) -> Example:
    return example if example.longest <= shares_up_to else example.flattened()


def recounted(prepared: Prepared, shares_up_to: int) -> Prepared:
    """Corrects the summary for a model that shares prefixes only in sequences of up to that many tokens."""
    summary = prepared.summary
    if not summary["shared_tokens"] or summary["longest"] <= shares_up_to:
        return prepared
    computed = DataStatistics()
    for example in prepared.store:
        computed.add_row(Encoded((as_computed(example, shares_up_to),)))
    counts = {key: computed.summary()[key] for key in ("tokens", "shared_tokens", "longest", "lengths")}
    return prepared._replace(summary=summary | counts)


def counted_and_logged(sources: Sequence[Prepared], shares_up_to: int) -> list[Prepared]:
    found = [recounted(each, shares_up_to) for each in sources]
    for each in found:
        log_counts(each.name, each.summary)
    return found


def unshared_workload(workload: Workload, shares_up_to: int, longest: int) -> Workload:
    """The workload for such a model, where the largest example has `longest` tokens to compute.

    The totals grow as much as any of the sampled steps does.
    """
    steps = [[as_computed(example, shares_up_to) for example in step] for step in workload.steps]
    growth = max(
        BatchWorkload.of(new).tokens / BatchWorkload.of(old).tokens
        for new, old in zip(steps, workload.steps, strict=True)
    )
    if growth == 1 and shares_up_to >= longest:
        return workload
    trained, evaluated = (
        extent._replace(
            largest=extent.largest if workload.per_token or not extent.largest else longest,
            total=math.ceil(extent.total * growth),
        )
        for extent in (workload.trained, workload.evaluated)
    )
    return workload._replace(
        steps=steps, trained=trained, evaluated=evaluated, trees=workload.trees if shares_up_to else Trees()
    )
