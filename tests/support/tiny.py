"""Small models, a small tokenizer and small data, all made without a network."""

import json
from functools import cache

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from packtrain import Example

transformers.logging.disable_progress_bar()

VOCABULARY = 331  # odd, so that no tile or shard divides it
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["the", "red", "boat", "sails", "past", "a", "quiet", "harbour", "at", "dawn"]


@cache
def _tokenizer_json():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([" ".join([*WORDS, "user", "assistant"])] * 10, trainer)
    return core.to_str()


def tokenizer(template=CHATML, *, adds_bos=False):
    core = Tokenizer.from_str(_tokenizer_json())
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 3)])
    special = {"eos_token": "<|endoftext|>", "bos_token": "<s>", "pad_token": "<|im_end|>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def model(family, **overrides):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 48,
        "intermediate_size": 72,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "pad_token_id": 2,
        "eos_token_id": 0,
        **({"head_dim": 16} if family in ("qwen3", "gemma2", "gemma3_text") else {}),
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings | overrides)
    return randomised(transformers.AutoModelForCausalLM.from_config(config))


@torch.no_grad()
def randomised(built):
    """Peaked logits and uneven norms and biases, since flat ones hide mistakes."""
    generator = torch.Generator().manual_seed(0)
    ends = [getattr(module, "weight", None) for module in (built.get_input_embeddings(), built.get_output_embeddings())]
    for parameter in built.parameters():
        if parameter.ndim > 1:
            spread = 3 if any(parameter is each for each in ends) else 1
            parameter.normal_(0, spread / max(parameter.shape[1:]) ** 0.5, generator=generator)
        else:  # around the model's own start, which is 1 for most norms and 0 for Gemma's
            parameter.round_().add_(0.3 * torch.randn(parameter.shape, generator=generator))
    return built


def save_model(folder, family, *, template=CHATML, **overrides):
    model(family, **overrides).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return folder


def chats(count, seed=0):
    generator = np.random.default_rng(seed)

    def turn(role):
        return {"role": role, "content": " ".join(generator.choice(WORDS, generator.integers(1, 9)))}

    return [{"messages": [turn(role) for role in ["user", "assistant"] * (1 + index % 2)]} for index in range(count)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sequence(generator, length, prefix=()):
    """Random tokens after `prefix`, with unequal weights, some of them 0. The last token is always scored."""
    tokens = np.concatenate([np.array(prefix, int), generator.integers(VOCABULARY, size=length)])
    weights = generator.uniform(0.5, 2, len(tokens)) * (generator.random(len(tokens)) < 0.7)
    weights[-1] = 1
    return tokens, weights


def documents(lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [Example.of(sequence(generator, length)) for length in lengths]


def tree(trunk, branches, seed=0):
    generator = np.random.default_rng(seed)
    prefix = generator.integers(VOCABULARY, size=trunk)
    sequences = [sequence(generator, length, prefix) for length in branches]
    for index, (tokens, weights) in enumerate(sequences):
        tokens[trunk], weights[trunk] = index, 1.5  # they fork exactly here, and the trunk's end predicts each
    return Example.of(*sequences)
