"""For compare.py: BERT-base with random weights, and labelled texts of changing length, alike in each contender."""

import numpy as np
import torch
import transformers
from setting import JOB
from tokenizers import Tokenizer, models, pre_tokenizers, processors

STEPS, MEDIAN, LONGEST = (2, 8, 32) if JOB["tiny"] else (40, 128, 512)  # in an epoch; a text's tokens
CLASSES = 4
_SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
_TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def texts_in_a_step(row):
    return int(row["group"].split()[0])


def write_job(folder, batch_size):
    """Saves the model, and returns an epoch's rows. packtrain has no dropout, so the peers are spared it too."""
    settings = {"num_labels": CLASSES, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**settings, **_TINY if JOB["tiny"] else {})
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)

    words = [f"w{number}" for number in range(config.vocab_size - len(_SPECIAL))]
    ids = {word: number for number, word in enumerate([*_SPECIAL.values(), *words])}
    core = Tokenizer(models.WordLevel(ids, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.BertProcessing(("[SEP]", ids["[SEP]"]), ("[CLS]", ids["[CLS]"]))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **_SPECIAL).save_pretrained(folder)

    chance, words = np.random.default_rng(0), np.array(words)
    lengths = chance.lognormal(np.log(MEDIAN), 0.7, STEPS * batch_size).astype(int).clip(3, LONGEST)
    return [{"text": " ".join(chance.choice(words, n - 2)), "label": int(chance.integers(CLASSES))} for n in lengths]
