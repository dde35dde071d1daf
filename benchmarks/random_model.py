"""A model folder of a workload's shape, made without a network."""

WORDS = ["the", "red", "boat", "sails", "past", "a", "quiet", "harbour", "at", "dawn", "user", "assistant"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


def save_random_model(folder, workload):
    from packtrain.tools.bench.workloads import WORKLOADS

    save_with_random_weights(folder, WORKLOADS[workload].config())


def save_with_random_weights(folder, config):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from packtrain.engine.device import default_device
    from packtrain.models.hf.pretrained import config_json
    from packtrain.models.hf.weights import random_decoder
    from packtrain.storage.tensor_files import write_tensors

    core = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(["<end>", "<other>", *WORDS])}, "<other>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE).save_pretrained(folder)
    model = random_decoder(config, torch.empty(0, device=default_device(), dtype=torch.bfloat16), defer=True)
    (folder / "config.json").write_bytes(config_json(config, torch.bfloat16))
    tensors = dict(model.deferred)
    for name, (values, scales) in model.deferred_mxfp4.items():
        del tensors[name]
        tensors |= {f"{name}_blocks": values, f"{name}_scales": scales}
    write_tensors(folder, "model", tensors)
