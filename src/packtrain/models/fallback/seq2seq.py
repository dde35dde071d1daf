"""An encoder-decoder model of transformers behind the engine's interface.

The model's own `forward` runs on padded groups (`padding.py`). Its hidden states are taken where they enter the head,
which is after any scaling such as T5's, and the scored ones go to the fused head.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForSeq2SeqLM

from packtrain.batch import Batch, Example, Layout, Segment
from packtrain.config.engine import EngineOptions
from packtrain.errors import UsageError
from packtrain.layers.heads import Outputs, score_entries
from packtrain.layers.lora import Noise
from packtrain.models.capabilities import Capabilities
from packtrain.models.fallback.attention import Unsuitable
from packtrain.models.fallback.base import TransformersModel, load_hf_model, quiet
from packtrain.models.fallback.padding import Padded, grouped, padded, pairs_of
from packtrain.models.fallback.probing import LENGTH, Probes, relative_error
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.seq2seq import start_token
from packtrain.ops.head import ChunkLoss, Head
from packtrain.ops.profiling import phase
from packtrain.ops.tiles import Logits

_SHORT = 5  # tokens of a probe


class Stacks:
    """Runs the encoder and the decoder, and describes the head without running it."""

    def __init__(self, model: Any, noise: Noise, start_token: int) -> None:
        self.model, self.start_token, self._noise = model, start_token, noise

    def logits(self, temperature: float = 1.0) -> Logits:
        head, bias = self.model.get_output_embeddings(), getattr(self.model, "final_logits_bias", None)  # BART's
        softcap = getattr(self.model.config.get_text_config(), "final_logit_softcapping", None)
        return Logits(head.weight, head.bias if bias is None else bias[0], softcap, temperature)

    def hidden(self, tokens: Tensor, layout: Layout, rows: Tensor) -> Tensor:
        """[rows, hidden]: the decoder's states that predict the tokens after those `rows` of the packed `tokens`."""
        groups, decoder_rows = padded(tokens, layout, self.start_token)
        hidden = torch.cat([self._call(group) for group in groups]).index_select(0, decoder_rows[rows])
        return hidden.to(self.model.get_output_embeddings().weight.dtype)

    def _call(self, group: Padded) -> Tensor:
        found: list[Tensor] = []

        def intercept(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            found.append(arguments[0])
            return arguments[0][:1, :1]  # the model goes on with one row's logits

        if self._noise.rate:  # the sources' rows and then the targets', whose positions count down from -1
            sources, targets = (torch.ones_like(each).cumsum(1).flatten() for each in (group.source, group.decoder))
            tokens = torch.cat([group.source.flatten(), group.decoder.flatten()])
            self._noise.begin(tokens, torch.cat([sources, -targets]))
        with self.model.get_output_embeddings().register_forward_pre_hook(intercept):
            self.model(
                input_ids=group.source, attention_mask=group.mask, decoder_input_ids=group.decoder, use_cache=False
            )
        return found[0].flatten(0, 1)


class Seq2SeqChecks(Probes):
    def __init__(self, stacks: Stacks, name: str) -> None:
        super().__init__(stacks.model, name)
        self._stacks = stacks

    @torch.no_grad()
    def run(self) -> None:
        """Refuses the model unless two pairs, padded together, get from the fused head what its own loss gives each."""
        first, second = self._tokens, self._others
        pairs = [(first, second[:-1]), (second[:-1], first)]  # one has its target padded, and one its source
        with self._refusing("it fails on plain tokens"):
            expected = torch.cat([self._own_logprobs(*pair) for pair in pairs])
            tokens, length = torch.cat([each for pair in pairs for each in pair]), 2 * LENGTH - 1
            layout = Layout((Segment(-1, 0, length),) * 2, first_scored=(LENGTH, LENGTH - 1))
            places = [*range(LENGTH, length), *range(length + LENGTH - 1, 2 * length)]
            scored = torch.tensor(places, device=tokens.device)
            hidden = self._stacks.hidden(tokens, layout, scored - 1)
            fused, _ = Head(self._stacks.logits()).logprobs(hidden, tokens[scored])
            if not relative_error(fused, expected) < self._close:
                raise Unsuitable("padded pairs with the fused head do not give its own loss")

    @torch.no_grad()
    def reading_the_source(self) -> set[nn.Module]:
        """The modules whose rows are the source's: the encoder's, and the keys and values of cross-attention."""
        found: set[nn.Module] = set()

        def note(module: nn.Module, arguments: tuple[Any, ...]) -> None:
            if arguments and isinstance(arguments[0], Tensor) and arguments[0].shape[:-1].numel() == LENGTH:
                found.add(module)

        with ExitStack() as hooks:
            for each in self._model.modules():
                hooks.enter_context(each.register_forward_pre_hook(note))
            self._logits(self._tokens)
        return found

    def _logits(self, tokens: Tensor) -> Tensor:
        outputs = self._model(input_ids=tokens[None], decoder_input_ids=self._others[None, :_SHORT], use_cache=False)
        logits: Tensor = outputs.logits[0]
        return logits

    def _own_logprobs(self, source: Tensor, target: Tensor) -> Tensor:
        """With the decoder's inputs as the model itself makes them from labels."""
        head = self._model.get_output_embeddings()
        if type(head) is not nn.Linear:
            raise Unsuitable("its head is not one linear layer")
        with head.register_forward_hook(lambda _, __, logits: logits.float()):
            outputs = self._model(input_ids=source[None], labels=target[None].clone(), use_cache=False)
        losses = functional.cross_entropy(outputs.logits[0], target, reduction="none")
        if not torch.isclose(outputs.loss, losses.mean(), rtol=1e-5):
            raise Unsuitable("its own loss is not the cross-entropy of the target")
        return -losses


class Seq2SeqModel(TransformersModel):
    task_type = "SEQ_2_SEQ_LM"
    can_pad = True  # as its checks have shown

    def __init__(self, hf_model: Any, name: str, start_token: int) -> None:
        super().__init__(hf_model, name)
        self.start_token = start_token
        self._stacks = Stacks(hf_model, self.noise, start_token)
        checks = Seq2SeqChecks(self._stacks, name)
        self.examine(checks)
        self._reads_source = checks.reading_the_source()

    def forward(self, batch: Batch, loss: ChunkLoss | None = None) -> Outputs:
        hidden, logits = self.unevaluated_logits(batch)
        with phase("head"):
            return score_entries(hidden, Head(logits, scratch_bytes=self.head_scratch_bytes), batch, loss)

    def unevaluated_logits(self, batch: Batch) -> tuple[Tensor, Logits]:
        hidden = self._stacks.hidden(batch.tokens, batch.layout, batch.scored.rows)
        return hidden, self._stacks.logits(batch.temperature)

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities()

    def count_calls(self, example: Example) -> int:
        lengths = [len(each.tokens) for each in example.sequences]
        return len(grouped(pairs_of(lengths, (each.first_scored for each in example.sequences))))

    def positions_for(self, example: Example) -> int:
        return max(max(each.first_scored, len(each.tokens) - each.first_scored) for each in example.sequences)

    def prepare_for_sharding(self) -> None:
        self.needs_equal_calls = True
        super().prepare_for_sharding()

    def resize_vocabulary(self, size: int) -> None:
        """Not by transformers, which would tie FLAN-T5's head to its embeddings."""
        old = self.vocabulary
        resized = {
            each: nn.Parameter(functional.pad(each.detach(), (0, 0, 0, size - old)))
            for each in self.vocabulary_parameters().values()
        }
        for module in self.hf_model.modules():
            if getattr(module, "weight", None) in resized:
                module.weight = resized[module.weight]
            if hasattr(module, "final_logits_bias"):
                module.final_logits_bias = functional.pad(module.final_logits_bias, (0, size - old))
        self.config.vocab_size = size

    def _dropout_keys(self, holder: nn.Module, rows: int) -> Tensor | None:
        keys = self.noise.dropout_keys
        return None if keys is None else keys[:rows] if holder in self._reads_source else keys[-rows:]


def load_seq2seq(source: Pretrained, config: Any, options: EngineOptions, like: Tensor) -> Seq2SeqModel:
    if options.router_aux_loss_coef:
        raise UsageError(f"{source.base} has no router loss that packtrain knows. Leave out --router-aux-loss-coef.")
    start = start_token(config, source.base)
    hf_model = load_hf_model(AutoModelForSeq2SeqLM, source, config, options, like)
    with quiet():
        return Seq2SeqModel(hf_model, source.base, start)
