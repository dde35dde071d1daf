"""Statistics of prepared data: the rows kept, dropped and cut, the tokens, and the columns ignored."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from packtrain.data.formats.documents import Chat, Document, empty_answers
from packtrain.data.tokenize.encoding import Encoded
from packtrain.wording import counted

logger = logging.getLogger(__name__)

COUNTS = (
    *("rows_read", "rows_kept", "rows_cut", "rows_split", "empty_prompts", "empty_answers", "opening_answers"),
    *("examples", "tokens", "scored_tokens", "shared_tokens"),
)
_IMAGE_COUNTS = ("images", "image_tokens")  # a shared one counts once; only data with images has them
_MOST_IGNORED = 20
MOST_BAD_ROWS = 5


@dataclass
class DataStatistics:
    counts: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    lengths: Counter[int] = field(default_factory=Counter)  # examples, by the power of two that holds their tokens
    longest: int = 0
    largest_image: int = 0  # in tokens
    formats: set[str] = field(default_factory=set)
    ignored: set[str] = field(default_factory=set)
    stops: set[int | str] = field(default_factory=set)
    bad_rows: list[str] = field(default_factory=list)

    def add_document(self, document: Document) -> None:
        self.ignored.update(str(name)[:40] for name in (*document.columns, *document.unread_within))
        for side in document.sides:
            if len(document.sides) == 1 and not document.is_prompt:
                self.counts["empty_answers"] += empty_answers(side)
            if isinstance(side, Chat) and side.turns:
                self.counts["empty_prompts"] += any(turn.role == "user" and turn.is_empty for turn in side.turns)
                self.counts["opening_answers"] += side.turns[0].trained

    def add_row(self, row: Encoded) -> None:
        counts = self.counts
        counts["rows_read"] += 1
        if row.dropped:
            self.dropped[row.dropped] += 1
            return
        counts["rows_kept"] += 1
        counts["rows_cut"] += row.cut
        counts["rows_split"] += row.split
        self.stops |= row.stops
        for example in row.examples:
            counts["examples"] += 1
            size = example.num_tokens
            counts["tokens"] += size
            counts["scored_tokens"] += example.num_scored
            counts["shared_tokens"] += sum(segment.start for segment in example.segments)
            self.lengths[1 << (size - 1).bit_length()] += 1
            self.longest = max(self.longest, size)
            for sequence, segment in zip(example.sequences, example.segments, strict=True):
                for image in sequence.images:
                    if image.start >= segment.start:
                        counts.update(images=1, image_tokens=image.stop - image.start)
                        self.largest_image = max(self.largest_image, image.stop - image.start)

    def add_summary(self, later: dict[str, Any]) -> None:
        """Adds the `summary` of later rows, or of another source."""
        self.counts.update({name: later[name] for name in COUNTS})
        self.counts.update({name: later.get(name, 0) for name in _IMAGE_COUNTS})
        self.largest_image = max(self.largest_image, later.get("largest_image", 0))
        self.dropped.update(later["dropped"])
        self.lengths.update({int(bound): count for bound, count in later["lengths"].items()})
        self.longest = max(self.longest, later["longest"])
        self.formats.update(filter(None, later["shape"].split(" + ")))
        self.ignored = set(sorted(self.ignored.union(later["ignored_columns"]))[:_MOST_IGNORED])
        self.stops.update(later["stop_tokens"], later["stop_texts"])
        self.bad_rows = (self.bad_rows + later["bad_rows"])[:MOST_BAD_ROWS]

    def summary(self) -> dict[str, Any]:
        images = {name: self.counts[name] for name in _IMAGE_COUNTS} | {"largest_image": self.largest_image}
        return {
            "shape": " + ".join(sorted(self.formats)),
            **{name: self.counts[name] for name in COUNTS},
            **(images if self.counts["images"] else {}),
            "dropped": dict(self.dropped),
            "longest": self.longest,
            "lengths": {str(bound): self.lengths[bound] for bound in sorted(self.lengths)},
            "ignored_columns": sorted(self.ignored),
            "stop_tokens": sorted(stop for stop in self.stops if isinstance(stop, int)),
            "stop_texts": sorted(stop for stop in self.stops if isinstance(stop, str)),
            "bad_rows": self.bad_rows,
        }


def reasons_in(summary: dict[str, Any]) -> str:
    return ", ".join(f"{reason} ({count:,})" for reason, count in summary["dropped"].items())


def log_counts(name: str, summary: dict[str, Any]) -> None:
    """Logs the numbers of rows and tokens. Callers adjust them first, as not every model shares prefixes."""
    rows, tokens = counted(summary["rows_read"], "row"), counted(summary["tokens"], "token")
    parts = [f"{summary['rows_kept']:,} of {rows} ({summary['shape']})", tokens]
    if "images" in summary:
        parts.append(f"{summary['image_tokens']:,} in {counted(summary['images'], 'image')}")
    if summary["scored_tokens"]:  # prompts have none
        parts.append(f"{summary['scored_tokens']:,} scored")
    if summary["shared_tokens"]:
        parts.append(f"{summary['shared_tokens']:,} saved by sharing")
    logger.info("%s: %s", name, ", ".join(parts))


def log_summary(name: str, summary: dict[str, Any], max_length: int) -> None:
    if summary["ignored_columns"]:
        logger.info("%s: columns ignored: %s", name, ", ".join(map(repr, summary["ignored_columns"])))
    for problem in summary["bad_rows"]:
        logger.warning("Skipped %s", problem)
    if summary["dropped"]:
        logger.warning("%s: rows dropped: %s", name, reasons_in(summary))
    for key, what in {
        "rows_cut": f"rows cut at {max_length} tokens (--max-length)",
        "rows_split": f"documents split at {max_length} tokens (--max-length)",
        "empty_prompts": "chats with an empty user turn",
        "empty_answers": "empty answers, which teach the model to stop at once",
        "opening_answers": "chats that open with an answer, which has no prompt and is only context",
    }.items():
        if summary[key]:
            logger.warning("%s: %s: %d", name, what, summary[key])
