"""Runs a stock model's own `forward`, and takes the hidden states from where they enter its head."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig

from packtrain.batch import Layout, sent
from packtrain.kernels.tiles import Logits
from packtrain.models.lora import Noise
from packtrain.models.rotary import fixed_up_to
from packtrain.models.stock.attention import packed_attention_in
from packtrain.models.stock.router import RouterLoss


@dataclass
class Route:
    """What the checks found. The defaults are the slow way, which is right for any causal model."""

    packs: bool = False
    head: tuple[float | None, float] | None = None  # the softcap and temperature with which the fused head is right
    router: RouterLoss | None = None
    has_other_loss: bool = False  # the model adds a term that only it can compute
    shifts_labels: bool = True
    reasons: list[str] = field(default_factory=list)  # for each slow way taken


class Rows(NamedTuple):
    values: Tensor  # [tokens, hidden], or the logits [tokens, vocabulary]
    router_logits: tuple[Tensor, ...]  # [tokens, experts] for each layer
    other_loss: Tensor | None = None  # [sequences]


class Backbone:
    def __init__(self, model: Any, forward: Callable[..., Any], noise: Noise | None = None, **arguments: Any) -> None:
        """`arguments` go to every call of `forward`."""
        self.model, self.forward, self.route = model, forward, Route()
        self._noise, self._arguments = noise or Noise(), {"use_cache": False, "return_dict": True} | arguments
        self._configs = list({id(each.config): each.config for each in model.modules() if _has_config(each)}.values())
        self.packs_up_to = fixed_up_to(model.config.get_text_config())

    @property
    def head(self) -> Any:
        return self.model.get_output_embeddings()

    def logits(self) -> Logits | None:
        """The recipe for the fused head, unless the model's is of another kind, or has since been wrapped."""
        head = self.head
        if self.route.head is None or type(head) is not nn.Linear or head._forward_hooks:
            return None
        return Logits(head.weight, head.bias, *self.route.head)

    def can_pack(self, longest: int) -> bool:
        return self.route.packs and (self.packs_up_to is None or longest <= self.packs_up_to)

    def outputs(self, **inputs: Any) -> Any:
        return self.forward(**self._arguments | inputs)

    def call(self, *, hidden: bool, **inputs: Any) -> Rows:
        """One call as the model takes it. The rows of a batch are laid end to end."""
        found: list[Tensor] = []

        def intercept(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            found.append(arguments[0])
            return arguments[0][..., :1, :]  # the model goes on with one row's logits

        with removing(self.head.register_forward_pre_hook(intercept) if hidden else None):
            outputs = self.outputs(**inputs)
        (values,) = found if hidden else [outputs.logits]
        routers = outputs.router_logits if self.route.router else ()
        return Rows(values.flatten(0, -2), tuple(each.flatten(0, -2) for each in routers))

    def packed(self, tokens: Tensor, positions: Tensor, layout: Layout, *, hidden: bool) -> Rows:
        self._noise.begin(tokens, positions)
        mask = torch.ones_like(tokens)[None]  # without one, transformers would look for documents itself
        with packed_attention_in(self._configs, layout):
            return self.call(hidden=hidden, input_ids=tokens[None], position_ids=positions[None], attention_mask=mask)

    def separate(self, tokens: Tensor, layout: Layout, *, hidden: bool) -> Rows:
        """Each run with its whole path as a call of its own."""
        on_paths = tokens if layout.key_rows is None else tokens[sent(layout.key_rows, tokens.device)]
        parts = []
        for run, path in zip(layout.runs, on_paths.split([run.keys for run in layout.runs]), strict=True):
            if run.length:
                self._noise.begin(path, torch.arange(len(path), device=path.device))
                rows = (
                    self._with_loss(path)
                    if self.route.has_other_loss
                    else self.call(hidden=hidden, input_ids=path[None])
                )
                parts.append(rows._replace(values=rows.values[run.start :]))
        routers = tuple(map(torch.cat, zip(*(part.router_logits for part in parts), strict=True)))
        others = [part.other_loss for part in parts if part.other_loss is not None]
        return Rows(torch.cat([part.values for part in parts]), routers, torch.stack(others) if others else None)

    def own_loss(self, tokens: Tensor, labels: Tensor) -> Any:
        """The model's outputs with its loss, from logits in fp32."""
        widen = None if self.head is None else self.head.register_forward_hook(lambda _, __, logits: logits.float())
        with removing(widen):
            return self.outputs(input_ids=tokens[None], labels=labels[None].clone())

    def _with_loss(self, tokens: Tensor) -> Rows:
        outputs = self.own_loss(tokens, tokens)
        logits = outputs.logits[0]
        if len(tokens) == 1:  # nothing is scored, and the model's mean is NaN
            return Rows(logits, (), logits.new_zeros(()))
        return Rows(logits, (), outputs.loss - functional.cross_entropy(logits[:-1], tokens[1:]))


def _has_config(module: nn.Module) -> bool:
    return isinstance(vars(module).get("config"), PreTrainedConfig)


@contextmanager
def removing(*handles: Any) -> Iterator[None]:
    """Removes hooks on leaving."""
    try:
        yield
    finally:
        for handle in filter(None, handles):
            handle.remove()
