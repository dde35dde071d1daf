"""Fast, exact post-training for Hugging Face language models. Only the names in `__all__` are public."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from packtrain.version import __version__ as __version__

if TYPE_CHECKING:
    from packtrain.batch import Example
    from packtrain.engine.engine import Engine
    from packtrain.engine.objective import Objective
    from packtrain.engine.shared_weights.attached import attach
    from packtrain.errors import UsageError
    from packtrain.inference.sampler import Sampler
    from packtrain.models.fallback.patching import patch
    from packtrain.ops.cross_entropy import linear_cross_entropy, token_logprobs
    from packtrain.tools.export import export

    sft: Callable[..., dict[str, float | None]]
    dpo: Callable[..., dict[str, float | None]]
    grpo: Callable[..., dict[str, float | None]]
    reward: Callable[..., dict[str, float | None]]
    classify: Callable[..., dict[str, float | None]]
    distill: Callable[..., dict[str, float | None]]

__all__ = [
    "Engine",
    "Example",
    "Objective",
    "Sampler",
    "UsageError",
    "attach",
    "classify",
    "distill",
    "dpo",
    "export",
    "grpo",
    "linear_cross_entropy",
    "patch",
    "reward",
    "sft",
    "token_logprobs",
]

# Imported on first use, so that `packtrain --help` does not wait for torch.
_MODULES = {
    "Engine": "engine.engine",
    "Example": "batch",
    "Objective": "engine.objective",
    "Sampler": "inference.sampler",
    "UsageError": "errors",
    "attach": "engine.shared_weights.attached",
    "export": "tools.export",
    "linear_cross_entropy": "ops.cross_entropy",
    "patch": "models.fallback.patching",
    "token_logprobs": "ops.cross_entropy",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f"packtrain.{_MODULES[name]}"), name)
    if name in import_module("packtrain.methods.registry").METHODS:
        return import_module("packtrain.methods.training").python_function(name)
    raise AttributeError(f"module 'packtrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
