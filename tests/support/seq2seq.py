"""Tiny encoder-decoder models, stored as the published ones are, and plain transformers on one pair at a time."""

import json

import numpy as np
import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import processors

from packtrain import Example
from tests.support import tiny

END, PAD, BOS = 0, 2, 3
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 40, "num_layers": 3, "num_decoder_layers": 2, "num_heads": 3}
_T5 |= {"decoder_start_token_id": PAD}
_BART = {"d_model": 32, "max_position_embeddings": 64, "bos_token_id": BOS, "decoder_start_token_id": END}
_BART |= {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 40, "forced_eos_token_id": None}
_BART |= {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 24}


def tokenizer(*, adds_bos=False):
    built = tiny.tokenizer(None)
    built.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> " * adds_bos + "$A <|endoftext|>", special_tokens=[("<s>", BOS), ("<|endoftext|>", END)]
    )
    return built


def save_model(folder, family, **overrides):
    """`family` is a model type, or "flan" for a T5 with a head of its own and no scaling before it."""
    is_t5, has_own_head = "t5" in family or family == "flan", family in ("flan", "mt5")
    settings = (_T5 if is_t5 else _BART) | {"vocab_size": tiny.VOCABULARY, "pad_token_id": PAD, "eos_token_id": END}
    if has_own_head:
        settings |= {"tie_word_embeddings": False, "feed_forward_proj": "gated-gelu"}
    config = transformers.AutoConfig.for_model(family.replace("flan", "t5"), **settings | overrides)
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone()) if has_own_head else model.lm_head.weight
    tiny.randomised(model)
    with torch.no_grad():
        for name, each in model.state_dict().items():
            if name.endswith(".q.weight"):  # T5 does not scale its scores
                each /= 3
            if name == "final_logits_bias":
                each.normal_()
    model.save_pretrained(folder)
    tokenizer(adds_bos=not is_t5).save_pretrained(folder)

    tensors, written = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    if has_own_head:
        written = {key: value for key, value in written.items() if key != "scale_decoder_outputs"}
        (folder / "config.json").write_text(json.dumps(written | {"tie_word_embeddings": False}))
        tensors["lm_head.weight"] = model.lm_head.weight.detach()
    if family == "t5":  # as t5-small: a tensor that nothing reads, and as others: a copy of the embeddings
        tensors["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"] = torch.ones(32, 3)
        tensors["encoder.embed_tokens.weight"] = tensors["shared.weight"].clone()
    if family == "bart":  # as bart-large-cnn
        tensors["model.decoder.embed_tokens.weight"] = tensors.pop("model.shared.weight")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def rows(count, seed=0):
    generator = np.random.default_rng(seed)

    def words(most):
        return " ".join(generator.choice(tiny.WORDS, generator.integers(1, most)))

    return [{"prompt": words(14), "completion": words(8)} for _ in range(count)]


def pairs(lengths, seed=0):
    """An example for each (source, target) in `lengths`. A target's weights are unequal, and some are 0."""
    generator, examples = np.random.default_rng(seed), []
    for source, target in lengths:
        tokens, weights = tiny.sequence(generator, source + target)
        weights[:source], weights[source] = 0, 1.5
        examples.append(Example.of((tokens, weights)))
    return examples


def load(folder, dtype=torch.float32):
    """A model, or an adapter on its base."""
    auto = transformers.AutoModelForSeq2SeqLM
    if not (folder / "adapter_config.json").exists():
        return auto.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    model = peft.AutoPeftModelForSeq2SeqLM.from_pretrained(folder, is_trainable=True, attn_implementation="eager")
    return model.to(dtype).eval()


def target_logprobs(model, source, target):
    """The model makes its decoder's inputs itself, from the labels."""
    source, target = (torch.tensor(each, dtype=torch.int64, device=model.device)[None] for each in (source, target))
    logits = model(input_ids=source, labels=target).logits[0]
    return logits.double().log_softmax(-1).gather(1, target.T)[:, 0]


@torch.no_grad()
def row_logprobs(model, tokenizer, row):
    encoded = tokenizer(row["prompt"], text_target=row["completion"])
    return target_logprobs(model, encoded["input_ids"], encoded["labels"])


def loss_and_gradients(model, examples):
    model.zero_grad()
    count, total = sum(example.num_scored for example in examples), 0.0
    for tokens, weights in (sequence for example in examples for sequence in example.sequences):
        start = np.flatnonzero(weights)[0]
        logprobs = target_logprobs(model, tokens[:start], tokens[start:])
        loss = -(logprobs * torch.tensor(weights[start:], device=model.device)).sum() / count
        loss.backward()
        total += loss.item()
    return total, {
        name.removeprefix("base_model.model.").replace(".default", ""): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
