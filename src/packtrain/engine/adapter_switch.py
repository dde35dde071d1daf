"""Turns a new adapter off for a while, so that one model serves as both the policy and its reference."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property

from torch import Tensor, nn

from packtrain.engine.policy import Policy
from packtrain.models.markers import tables_of


class AdapterSwitch:
    """For an unsharded model whose adapter has only LoRA, and embedding rows of tokens that the base has."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    @contextmanager
    def off(self) -> Iterator[None]:
        """Inside, the policy scores as the base model does."""
        model = self._policy.model
        base_rows = self._base_rows
        trained = {weight: weight.data[model.trained_rows[weight]] for weight in base_rows}
        # The rows change in place, so other processes must not read meanwhile. They hear of no failure inside,
        # since the weights are whole again after it.
        with closing(ExitStack()) as readers_out, model.without_lora():
            if base_rows:
                for hook in self._policy.hooks:
                    readers_out.enter_context(hook.around_update())
            try:
                self._write(base_rows)
                yield
            finally:
                self._write(trained)

    @cached_property
    def _base_rows(self) -> dict[nn.Parameter, Tensor]:
        """The base's values of the trained rows. They come from its files, since a resumed model has lost them."""
        model = self._policy.model
        if not model.trained_rows:
            return {}
        source = self._policy.pretrained
        rows = {}
        for table in tables_of(source, source.weight_files()):
            weight = model.base_parameters()[f"{table.module}.weight"]
            rows[weight] = table.weight[model.trained_rows[weight].cpu()].to(weight)
        return rows

    def _write(self, rows: dict[nn.Parameter, Tensor]) -> None:
        for weight, values in rows.items():
            weight.data[self._policy.model.trained_rows[weight]] = values
