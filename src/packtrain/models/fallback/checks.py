"""Tests a transformers model on a few tokens, to find the fast paths on which it still gives its own results."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from packtrain.batch import Layout, Segment
from packtrain.models.fallback.attention import Unsuitable
from packtrain.models.fallback.backbone import Backbone, Balancing
from packtrain.models.fallback.probing import LENGTH, Probes, relative_error
from packtrain.ops.head import Head
from packtrain.ops.tiles import Logits

_FORK = 4


class Checks(Probes):
    def __init__(self, backbone: Backbone, name: str) -> None:
        super().__init__(backbone.model, name)
        self._backbone, self._route = backbone, backbone.route
        self.reasons = backbone.route.reasons

    def run(self) -> None:
        """Fills in the backbone's route, or refuses the model."""
        with torch.enable_grad(), self._refusing("it fails on plain tokens"):
            self._check_causal()
            self._check_loss()
            if self._route.has_other_loss:
                self.reasons.append("it adds a term to its loss, so each sequence runs alone with full logits")
                return
            with self._falling_back("its logits are computed in full"):
                self._check_head()
            with self._falling_back("each sequence runs alone"):
                self._check_packing()

    @torch.no_grad()
    def counts_padding(self) -> bool:
        """Whether the model's default positions count left padding. OPT's skip it."""
        steps = torch.arange(LENGTH, device=self._tokens.device)[None]
        mask = (steps >= _FORK).long()
        own, by_column = (
            self._logits(self._tokens, attention_mask=mask, **each) for each in ({}, {"position_ids": steps})
        )
        return relative_error(own[_FORK:], by_column[_FORK:]) < self._same

    def _logits(self, tokens: Tensor, **inputs: Any) -> Tensor:
        return self._backbone.call(hidden=False, input_ids=tokens[None], **inputs).values

    def _check_causal(self) -> None:
        logits, influence = self._result_and_influence(lambda: self._logits(self._tokens), slice(_FORK))
        if len(logits) != LENGTH or not (influence.isfinite().all() and influence[:_FORK].all()):
            raise Unsuitable("its logits have no usable gradient")
        if influence[_FORK:].max() > self._same * influence[:_FORK].max() / 10:
            raise Unsuitable("later tokens change its predictions for earlier ones, so it is not causal")

    @torch.no_grad()
    def _check_loss(self) -> None:
        """Finds what the model's loss adds to the cross-entropy. Two sets of labels must give the same extra term."""
        extras: dict[int, list[float]] = {1: [], 0: []}  # by how far the labels are shifted
        for labels in (self._tokens, self._others):
            outputs = self._backbone.own_loss(self._tokens, labels)
            if getattr(outputs, "loss", None) is None:
                return
            logits, loss = outputs.logits[0], outputs.loss.float().item()
            for shift, found in extras.items():
                found.append(loss - functional.cross_entropy(logits[: LENGTH - shift].float(), labels[shift:]).item())
        rounding = max(abs(loss), 1) * max(torch.finfo(outputs.loss.dtype).eps, 2e-6)
        # In half precision two runs may choose other experts, which moves a router's loss.
        noise = rounding if self._epsilon < 1e-4 else max(rounding, abs(extras[1][0]) / 10)
        if abs(extras[1][0] - extras[1][1]) > noise:
            if max(map(abs, extras[0])) > rounding:
                raise Unsuitable("its own loss is not the cross-entropy of the next token")
            self._route.shifts_labels = False
        elif abs(extra := extras[1][1]) > rounding or isinstance(getattr(outputs, "aux_loss", None), Tensor):
            self._route.router = self._router(outputs, extra, rounding)
            self._route.has_other_loss = self._route.router is None and abs(extra) > rounding

    def _router(self, outputs: Any, extra: float, rounding: float) -> Balancing | None:
        try:
            router = Balancing(self._model.router_aux_loss_coef, self._model.num_experts_per_tok)
            logits = [each.flatten(0, -2) for each in outputs.router_logits]
            balance = router._replace(coefficient=1)(logits).item()
            is_standard = math.isclose(balance, outputs.aux_loss.item(), rel_tol=max(self._epsilon, 1e-5))
        except (AttributeError, TypeError, RuntimeError):
            return None
        explains = math.isclose(balance * router.coefficient, extra, rel_tol=self._same, abs_tol=rounding)
        return router if is_standard and explains else None

    @torch.no_grad()
    def _check_head(self) -> None:
        """Feeds known values through whatever follows the head, to read off its softcap and scale."""
        head = self._backbone.head
        if type(head) is not nn.Linear:
            raise Unsuitable("its head is not one linear layer")
        raw = torch.linspace(-60, 60, LENGTH * len(head.weight), device=self._tokens.device).view(LENGTH, -1)
        raw[0, 0], raw[1, 0] = tiny, huge = 2.0**-12, 2.0**20
        with head.register_forward_hook(lambda *_: raw[None].clone()):
            transformed = self._logits(self._tokens)
        slope, ceiling = transformed[0, 0].item() / tiny, transformed[1, 0].item()
        softcap = None if ceiling > slope * huge / 2 else _round_to_fp32(ceiling / slope)
        logits = Logits(head.weight, head.bias, softcap, _round_to_fp32(1 / slope))
        if transformed.shape != raw.shape or not torch.allclose(transformed, logits.transform(raw)[0], 1e-5, 1e-5):
            raise Unsuitable("it changes them in a way that the fused head lacks")

        hidden, own = self._backbone.call(hidden=True, input_ids=self._tokens[None]).values, self._logits(self._tokens)
        expected = -functional.cross_entropy(own.float(), self._others, reduction="none")
        fused, _ = Head(logits).logprobs(hidden.to(head.weight.dtype), self._others)
        if not (fused - expected).abs().max() <= 4 * self._same * own.abs().max():
            raise Unsuitable("the fused head does not match them")
        self._route.head = logits.softcap, logits.temperature

    def _check_packing(self) -> None:
        """Compares a packed batch with separate calls: a document, a branch of it, another, and the first again."""
        if not any(getattr(self._model, f"_supports_{name}", False) for name in ("sdpa", "flash_attn", "flex_attn")):
            raise Unsuitable("it has attention or recurrence of its own")
        if getattr(self._model.config.get_text_config(), "attn_temperature_tuning", False):  # only after 8,192 tokens
            raise Unsuitable("it scales its queries by their place in the row")
        backbone, hidden = self._backbone, self._route.head is not None
        first, second, steps = self._tokens, self._others, torch.arange(LENGTH, device=self._tokens.device)
        tokens = torch.cat([first, second[_FORK:], second, first])
        document, branch = Segment(-1, 0, LENGTH), Segment(0, _FORK, LENGTH - _FORK)
        layout = Layout((document, branch, document, document))
        positions = torch.cat([steps, steps[_FORK:], steps, steps])

        def packed() -> Tensor:
            return backbone.packed(tokens, positions, layout, hidden=hidden).values

        values, influence = self._result_and_influence(packed, slice(-LENGTH, None))
        if influence[:-LENGTH].any():
            raise Unsuitable("its state would cross from one document to the next")
        with torch.no_grad():
            placed = relative_error(self._logits(first, position_ids=steps[None]), self._logits(first))
            if not (placed < self._same and relative_error(values[-LENGTH:], values[:LENGTH]) < 2 * self._same):
                raise Unsuitable("it does not take its positions as given")
            if not relative_error(values, backbone.separate(tokens, layout, hidden=hidden).values) < self._close:
                raise Unsuitable("packed documents do not match separate ones")
        self._route.packs = True


def _round_to_fp32(number: float) -> float:
    """Keeps the seven digits that fp32 can measure, so that a softcap of 30 reads as 30."""
    return float(f"{number:.7g}")
