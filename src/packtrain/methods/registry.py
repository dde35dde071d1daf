"""The training methods. An entry gives a method its command, its Python function and its `plan`. Imports no torch."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from packtrain.config.training import TrainingOptions
from packtrain.methods.classify.options import ClassifyOptions
from packtrain.methods.distill.options import DistillOptions
from packtrain.methods.dpo.options import DpoOptions
from packtrain.methods.reward.options import RewardModelOptions
from packtrain.methods.rl.options import GrpoOptions
from packtrain.methods.sft.options import SftOptions

if TYPE_CHECKING:
    from packtrain.methods.training import TrainingMethod


class Entry(NamedTuple):
    options: type[TrainingOptions]
    implementation: str  # `module:Class` under this package; it needs torch, so it is imported on first use
    summary: str

    def load(self) -> type["TrainingMethod"]:
        method: type[TrainingMethod] = resolve_name(f"packtrain.methods.{self.implementation}")
        return method


METHODS = {
    "sft": Entry(SftOptions, "sft.method:Sft", "Fine-tune a model on chats, or continue its pretraining on text."),
    "dpo": Entry(DpoOptions, "dpo.method:Dpo", "Train on preference pairs or labelled answers."),
    "grpo": Entry(GrpoOptions, "rl.method:Grpo", "Learn from rewards on the model's own completions."),
    "reward": Entry(RewardModelOptions, "reward.method:RewardModelling", "Train a reward model on preference pairs."),
    "classify": Entry(
        ClassifyOptions, "classify.method:Classify", "Train a classifier or regressor on labelled texts."
    ),
    "distill": Entry(
        DistillOptions, "distill.method:Distill", "Learn a teacher model's distribution of each next token."
    ),
}
