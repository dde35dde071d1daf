"""What the checks of all models on transformers' layers share: a few tokens, and ways to watch them pass.

Leaks between tokens are detected by gradients, which are exactly zero where nothing flows, in any precision. Values are
compared as well, to within the dtype's rounding.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from packtrain.errors import UsageError, first_line
from packtrain.models.fallback.attention import PackedMask, Unsuitable

LENGTH = 9
_DROPOUT_NAMES = re.compile(r"dropout|pdrop|layerdrop|drop_prob")


class Probes(ABC):
    def __init__(self, model: Any, name: str) -> None:
        self._model, self._name = model, name
        self.reasons: list[str] = []  # one for each slow path taken
        with self._refusing("it does not show its token embeddings"):
            weight = self._model.get_input_embeddings().weight
        self._generator = torch.Generator().manual_seed(0)
        # Special tokens lie at either end of a vocabulary.
        ordinary = len(weight) // 8, len(weight) // 2 + 1
        tokens = torch.randint(*ordinary, (2, LENGTH), generator=self._generator, device="cpu")
        self._tokens, self._others = tokens.to(weight.device)
        self._epsilon = torch.finfo(weight.dtype).eps
        self._same = max(2 * self._epsilon, 1e-3)  # the same arithmetic, perhaps in another order
        self._close = max(12 * self._epsilon, 1e-3)  # through another attention kernel

    @abstractmethod
    def run(self) -> None:
        """Finds the fast paths on which the model gives its own results, or refuses it."""

    @abstractmethod
    def _logits(self, tokens: Tensor) -> Tensor:
        """The model's own outputs for one sequence."""

    @torch.no_grad()
    def is_free_of_noise(self) -> bool:
        """Whether the model runs in its present mode, and draws no random number."""
        device = self._tokens.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        before = generator.get_state(), torch.get_rng_state()
        try:
            self._logits(self._tokens)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return False
        return all(map(torch.equal, before, (generator.get_state(), torch.get_rng_state())))

    def usage(self) -> tuple[set[nn.Module], set[Tensor]]:
        """Returns the modules that text runs through, and the parameters that get a gradient from it."""
        called: set[nn.Module] = set()
        with ExitStack() as hooks, torch.enable_grad():
            for each in self._model.modules():
                hooks.enter_context(each.register_forward_pre_hook(lambda module, _: called.add(module)))
            pending, seen = [self._logits(self._tokens).grad_fn], set()
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += (following for following, _ in node.next_functions)
        with torch.no_grad():
            self._logits(self._tokens)  # a model may keep its last state, and with it that graph
        return called, {node.variable for node in seen if hasattr(node, "variable")}

    @contextmanager
    def _refusing(self, problem: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            problem = str(error) if isinstance(error, Unsuitable) else f"{problem} ({first_line(error)})"
            raise UsageError(f"{self._name} cannot be trained: {problem}. Choose another model.") from error

    @contextmanager
    def _falling_back(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            reason = f"its code does not allow otherwise ({first_line(error)[:100]})"
            if isinstance(error, Unsuitable):
                reason = str(error)
            elif PackedMask.__name__ in str(error):
                reason = "it does arithmetic on its attention mask"
            self.reasons.append(f"{consequence}, since {reason}")

    def _result_and_influence(self, compute: Callable[[], Tensor], rows: slice) -> tuple[Tensor, Tensor]:
        """Returns `compute()`, and the norm of the gradient that its `rows` send to each token's embedding."""
        probes: list[Tensor] = []

        def add_probe(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
            probes.append(torch.zeros_like(embedded, requires_grad=True))
            return embedded + probes[-1]

        with self._model.get_input_embeddings().register_forward_hook(add_probe):
            result = compute()
        upstream = torch.randn(result[rows].shape, generator=self._generator, device="cpu").to(result)
        (gradient,) = torch.autograd.grad(result[rows], probes[0], upstream)
        return result.detach(), gradient.reshape(len(result), -1).float().norm(dim=1)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode again."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def dropout_rates(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """The path, the module and the attribute of each dropout rate that is not zero."""
    for path, module in model.named_modules():
        for name, value in list(vars(module).items()):
            is_rate = name == "p" if isinstance(module, nn.Dropout) else _DROPOUT_NAMES.search(name)
            if is_rate and isinstance(value, float) and value:
                yield f"{path}.{name}", module, name


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())
