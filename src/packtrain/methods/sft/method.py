from collections.abc import Iterable

from packtrain.data.store import ExampleIndex
from packtrain.engine.objective import CROSS_ENTROPY
from packtrain.methods.data import MethodData
from packtrain.methods.training import TrainingMethod
from packtrain.trainer.method import LossBatch


class SftData(MethodData):
    kinds = ("causal", "seq2seq")


class Sft(TrainingMethod):
    data_class = SftData

    def loss_batch(self, indices: Iterable[ExampleIndex], step: int | None) -> LossBatch:
        return answer_batch(indices)


def answer_batch(indices: Iterable[ExampleIndex]) -> LossBatch:
    return LossBatch((store[index] for store, index in indices), CROSS_ENTROPY)
