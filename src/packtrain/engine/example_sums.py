"""An evaluation's sums for each example apart, from which come a source's own metrics and standard errors."""

from collections import defaultdict
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packtrain.batch import Batch, Scored
from packtrain.distributed.mesh import Ranks
from packtrain.engine.micro_batches import Packed
from packtrain.layers.heads import Outputs

TOKEN_ACCURACY = "mean_token_accuracy"


def evaluated_sums(packed: Packed, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
    """The objective's sums, and the scored tokens that were the model's first choice if the batch asked for those."""
    sums = packed.sums(batch, outputs)
    if outputs.top_tokens is not None:
        sums[TOKEN_ACCURACY] = ((outputs.top_tokens == batch.scored.targets) & (batch.scored.weights != 0)).sum()
    return sums


class ExampleSums:
    """Runs the objective again on each example's part of a micro-batch, on the host. So it suits any objective."""

    def __init__(self) -> None:
        self.counts: list[float] = []  # the objective's, of each example so far
        self._parts: list[tuple[int, dict[str, NDArray[np.float64]]]] = []  # this rank's, with their examples' numbers
        self._owners = np.zeros(0, np.int64)  # the number of each sequence's example, in the latest group

    def begin(self, packed: Packed) -> None:
        sizes = [len(example.sequences) for example in packed.examples]
        self._owners = np.repeat(len(self.counts) + np.arange(len(sizes)), sizes)
        self.counts += map(packed.objective.count, packed.examples)

    def add(self, packed: Packed, batch: Batch, outputs: Outputs) -> None:
        scored = batch.scored.to(torch.device("cpu"))
        auxiliary, top_tokens = (
            None if each is None else each.cpu() for each in (outputs.auxiliary, outputs.top_tokens)
        )
        logprobs = outputs.logprobs.cpu()
        owners = self._owners[scored.sequence_ids.numpy()]
        for first, stop in pairwise([*np.flatnonzero(np.diff(owners, prepend=-1)).tolist(), len(owners)]):
            entries = slice(*scored.sequences.numpy().searchsorted([first, stop]).tolist())
            part = Outputs(
                logprobs[entries],
                None,
                None if auxiliary is None else auxiliary[first:stop],
                None if top_tokens is None else top_tokens[entries],
            )
            sums = evaluated_sums(packed, replace(batch, scored=_of_sequences(scored[entries], first, stop)), part)
            kept = {name: each.double().numpy() for name, each in sums.items() if name not in packed.objective.extrema}
            self._parts.append((int(owners[first]), kept))

    def gathered(self, ranks: Ranks) -> dict[str, NDArray[np.float64]]:
        """Each sum as [examples], or for a vector [examples, width]. All ranks call it."""
        parts = defaultdict(list)
        for number, sums in chain(*ranks.gather(self._parts if ranks.reports else [])):
            for name, value in sums.items():
                parts[name].append((number, value))
        found = {}
        for name, some in parts.items():
            numbers, values = map(np.array, zip(*some, strict=True))
            found[name] = np.zeros((len(self.counts), *values.shape[1:]))
            np.add.at(found[name], numbers, values)  # a large tree comes in several parts
        return found


def _of_sequences(scored: Scored, first: int, stop: int) -> Scored:
    """Takes the entries of just those sequences, and numbers the sequences anew."""
    return replace(
        scored,
        sequences=scored.sequences - first,
        sequence_ids=scored.sequence_ids[first:stop],
        sequence_columns={name: values[first:stop] for name, values in scored.sequence_columns.items()},
    )
