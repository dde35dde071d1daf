"""Supervised fine-tuning, and on plain text continued pretraining."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from packtrain.config.training import SftOptions
from packtrain.data.store import Place
from packtrain.objectives.likelihood import CROSS_ENTROPY
from packtrain.recipes.training import Data, Location, Training
from packtrain.train.engine import Lesson
from packtrain.train.method import Method


def sft(
    model: Location | None = None,
    data: Data | Sequence[Data] | None = None,
    output_dir: Location | None = None,
    **options: Any,
) -> dict[str, float | None]:
    """Fine-tunes `model` on `data` into `output_dir`, and returns the last step's metrics.

    Takes the options of `packtrain sft`. A source may also be an iterable of dicts or a `datasets.Dataset`.
    """
    return Training("sft", SftOptions, (model, data, output_dir), options).complete(lambda _: _Sft())


class _Sft(Method):
    def lessons(self, places: Iterable[Place]) -> Iterator[Lesson]:
        yield Lesson((store[index] for store, index in places), CROSS_ENTROPY)
