"""What a run remembers of its earlier data, once it is resumed with --accept-changed-data."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from packtrain.data.corpus import Selection, shuffled
from packtrain.data.preparation import Prepared

logger = logging.getLogger(__name__)


class DataChange(BaseModel):
    """An entry of `data_changes` in run.json. It describes the data before the change."""

    step: int  # the last that was taken on it
    fingerprint: str | None
    rows: list[tuple[int, int]]  # read and kept, for each source


def never_trained(
    held_out: Selection, sources: Sequence[Prepared], changes: Sequence[DataChange], fraction: float, seed: int
) -> Selection:
    """The held-out examples that the run cannot have trained on before its data changed.

    A source holds out the first rows that it keeps, in an order that depends on how many rows it has. While that number
    stays, the start of the order was never trained on. Once it changes, any row may have been.
    """
    by_store = defaultdict(list)
    for store, index in held_out:
        by_store[store].append(index)
    parts = []
    for number, (_, store, summary) in enumerate(sources):
        indices = by_store[store]
        for change in changes:
            read, kept = change.rows[number] if len(change.rows) == len(sources) else (0, 0)
            if read != summary["rows_read"]:
                indices = []
            elif kept != summary["rows_kept"]:
                start = np.arange(max(round(fraction * kept), 1))
                unseen = set(shuffled(start, store.num_rows, "held out", seed).tolist())
                indices = [index for index in indices if store.row_of(index) in unseen]
        parts.append((store, np.array(indices, np.int64)))
    found = Selection(parts)
    if len(found) < len(held_out):
        logger.warning(
            "Evaluation leaves out %d of the %d held-out examples, since the run may have trained on them before its "
            "data changed. To evaluate on other rows, resume with --eval-data.",
            len(held_out) - len(found),
            len(held_out),
        )
    return found
