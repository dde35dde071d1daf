"""Tiny BERT-like encoders, with a tokenizer that has special tokens and token types."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from packtrain import Example, Objective
from tests.support import tiny

POSITIONS = 40
_SPECIAL = {"cls_token": "[CLS]", "pad_token": "[PAD]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
_IDS = {"cls_token_id": 0, "bos_token_id": 0, "pad_token_id": 1, "sep_token_id": 2, "eos_token_id": 2}
_WINDOWS = {"local_attention": 6, "global_attn_every_n_layers": 2, **_IDS}
_FAMILIES = {
    "distilbert": {"hidden_dim": 48},
    "electra": {"embedding_size": 24},
    "albert": {"embedding_size": 24},
    "modernbert": _WINDOWS | {"classifier_pooling": "mean"},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 32},
}


def tokenizer(*, has_types=True):
    words = [*_SPECIAL.values(), *tiny.WORDS]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 0), ("[SEP]", 2)]
    )
    names = ["input_ids", *["token_type_ids"] * has_types, "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=names, **_SPECIAL)


def model(family, auto=transformers.AutoModelForMaskedLM, **overrides):
    sizes = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 48, "max_position_embeddings": POSITIONS, "pad_token_id": 1}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | _FAMILIES.get(family, {}) | overrides)
    return tiny.randomised(auto.from_config(config)).eval()


def save_model(folder, family, auto=transformers.AutoModelForMaskedLM, **overrides):
    """By default as such models are published: with a head for masked tokens."""
    model(family, auto, **overrides).save_pretrained(folder)
    tokenizer(has_types=family in ("bert", "electra", "albert")).save_pretrained(folder)
    return folder


def save_classifier(folder, family, **overrides):
    return save_model(folder, family, transformers.AutoModelForSequenceClassification, num_labels=3, **overrides)


def texts(lengths, seed):
    """Examples of which a classifier reads the last token's row."""
    generator = torch.Generator().manual_seed(seed)
    return [Example.of((torch.randint(32, (n,), generator=generator), [0] * (n - 1) + [1])) for n in lengths]


SQUARES = Objective(lambda logits, scored: (logits.square().sum(1) * scored.weights).sum(), count=lambda _: 1)
