"""Fast, exact post-training for Hugging Face language models. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from packtrain.version import __version__ as __version__

if TYPE_CHECKING:
    from packtrain.batch import Example
    from packtrain.errors import UsageError
    from packtrain.kernels.cross_entropy import linear_cross_entropy, token_logprobs
    from packtrain.models.stock.patching import patch
    from packtrain.objectives import Objective
    from packtrain.recipes.dpo import dpo
    from packtrain.recipes.grpo import grpo
    from packtrain.recipes.sft import sft
    from packtrain.rollout.sampler import Sampler
    from packtrain.train.engine import Engine
    from packtrain.train.live.attached import attach

__all__ = [
    "Engine",
    "Example",
    "Objective",
    "Sampler",
    "UsageError",
    "attach",
    "dpo",
    "grpo",
    "linear_cross_entropy",
    "patch",
    "sft",
    "token_logprobs",
]

# Imported on first use, so that `packtrain --help` does not wait for torch.
_MODULES = {
    "Engine": "train.engine",
    "Example": "batch",
    "Objective": "objectives",
    "Sampler": "rollout.sampler",
    "UsageError": "errors",
    "attach": "train.live.attached",
    "dpo": "recipes.dpo",
    "grpo": "recipes.grpo",
    "linear_cross_entropy": "kernels.cross_entropy",
    "patch": "models.stock.patching",
    "sft": "recipes.sft",
    "token_logprobs": "kernels.cross_entropy",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'packtrain' has no attribute {name!r}")
    return getattr(import_module(f"packtrain.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
