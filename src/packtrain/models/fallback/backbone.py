"""Runs a transformers model's own `forward`, and captures the hidden states where they enter its head."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from packtrain.batch import Layout, Segment, sent
from packtrain.layers.lora import Noise
from packtrain.layers.rotary import fixed_up_to
from packtrain.layers.router_loss import RouterLoss, router_sums
from packtrain.models.fallback.attention import configs_in, packed_attention_in
from packtrain.ops.tiles import Logits


class Balancing(NamedTuple):
    """The usual load-balancing loss, as a model on transformers' layers sets it."""

    coefficient: float
    top_k: int

    def __call__(self, logits: Sequence[Tensor], layout: Layout | None = None) -> Tensor:
        """From each layer's router logits [tokens, experts], the loss of each sequence, or of all tokens as one."""
        by_layer = (each.softmax(-1) for each in logits)
        sums: Any = sum(router_sums(each.float(), each.topk(self.top_k).indices) for each in by_layer)
        return RouterLoss(self.coefficient, len(logits))(sums, layout or Layout((Segment(-1, 0, len(sums)),)))


@dataclass
class Route:
    """Which fast paths the checks allow. The defaults are the slow path, which is right for any causal model."""

    packs: bool = False
    head: tuple[float | None, float] | None = None  # the softcap and temperature with which the fused head is right
    router: Balancing | None = None
    has_other_loss: bool = False  # the model adds a term that only it can compute
    shifts_labels: bool = True
    reasons: list[str] = field(default_factory=list)  # one for each slow path taken


class Rows(NamedTuple):
    values: Tensor  # [tokens, hidden], or the logits [tokens, vocabulary]
    router_logits: tuple[Tensor, ...]  # [tokens, experts] for each layer
    other_loss: Tensor | None = None  # [sequences]


class Backbone:
    def __init__(self, model: Any, forward: Callable[..., Any], noise: Noise | None = None, **arguments: Any) -> None:
        """`arguments` go to every call of `forward`."""
        self.model, self.forward, self.route = model, forward, Route()
        self._noise, self._arguments = noise or Noise(), {"use_cache": False, "return_dict": True} | arguments
        self._configs = configs_in(model)
        self.packs_up_to = fixed_up_to(model.config.get_text_config())

    @property
    def head(self) -> Any:
        return self.model.get_output_embeddings()

    def logits(self) -> Logits | None:
        """The fused head's `Logits`, or None if the model's head does not suit it, or has been wrapped or hooked."""
        head = self.head
        if self.route.head is None or type(head) is not nn.Linear or head._forward_hooks:
            return None
        return Logits(head.weight, head.bias, *self.route.head)

    def can_pack(self, longest: int) -> bool:
        return self.route.packs and (self.packs_up_to is None or longest <= self.packs_up_to)

    def outputs(self, **inputs: Any) -> Any:
        return self.forward(**self._arguments | inputs)

    def call(self, *, hidden: bool, **inputs: Any) -> Rows:
        """Calls the model. Returns its logits, or with `hidden` its last hidden states, flattened over the batch."""
        found: list[Tensor] = []

        def intercept(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            found.append(arguments[0])
            return arguments[0][..., :1, :]  # the model goes on with one row's logits

        with self.head.register_forward_pre_hook(intercept) if hidden else nullcontext():
            outputs = self.outputs(**inputs)
        (values,) = found if hidden else [outputs.logits]
        routers = outputs.router_logits if self.route.router else ()
        return Rows(values.flatten(0, -2), tuple(each.flatten(0, -2) for each in routers))

    def packed(self, tokens: Tensor, positions: Tensor, layout: Layout, *, hidden: bool) -> Rows:
        self._noise.begin(tokens, positions)
        mask = torch.ones_like(tokens)[None]  # without one, transformers would look for documents itself
        with packed_attention_in(self._configs, layout):
            return self.call(hidden=hidden, input_ids=tokens[None], position_ids=positions[None], attention_mask=mask)

    def separate(
        self,
        tokens: Tensor,
        layout: Layout,
        *,
        hidden: bool,
        around: Callable[[int], AbstractContextManager[dict[str, Tensor]]] = lambda _: nullcontext({}),
    ) -> Rows:
        """Runs each segment, with its whole path, in a call of its own. `around(its index)` gives further arguments."""
        on_paths = tokens if layout.key_rows is None else tokens[sent(layout.key_rows, tokens.device)]
        paths = on_paths.split([segment.keys for segment in layout.segments])
        parts = []
        for index, (segment, path) in enumerate(zip(layout.segments, paths, strict=True)):
            if not segment.length:
                continue
            self._noise.begin(path, torch.arange(len(path), device=path.device))
            with around(index) as inputs:
                if self.route.has_other_loss:
                    rows = self._with_loss(path, **inputs)
                else:
                    rows = self.call(hidden=hidden, input_ids=path[None], **inputs)
            parts.append(rows._replace(values=rows.values[segment.start :]))
        routers = tuple(map(torch.cat, zip(*(part.router_logits for part in parts), strict=True)))
        others = [part.other_loss for part in parts if part.other_loss is not None]
        return Rows(torch.cat([part.values for part in parts]), routers, torch.stack(others) if others else None)

    def own_loss(self, tokens: Tensor, labels: Tensor, **inputs: Tensor) -> Any:
        """The model's outputs with its loss, from logits in fp32."""
        with nullcontext() if self.head is None else self.head.register_forward_hook(lambda _, __, out: out.float()):
            return self.outputs(input_ids=tokens[None], labels=labels[None].clone(), **inputs)

    def _with_loss(self, tokens: Tensor, **inputs: Tensor) -> Rows:
        outputs = self.own_loss(tokens, tokens, **inputs)
        logits = outputs.logits[0]
        if len(tokens) == 1:  # nothing is scored, and the model's mean is NaN
            return Rows(logits, (), logits.new_zeros(()))
        return Rows(logits, (), outputs.loss - functional.cross_entropy(logits[:-1], tokens[1:]))
