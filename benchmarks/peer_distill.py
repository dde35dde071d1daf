"""Times TRL's GKD trainer on given answers for compare.py: a warm epoch, with fused AdamW and no recomputation.

It holds both models' whole logits. `halved` takes a step in two micro-batches, for GPUs on which those do not fit.
"""

import json
from pathlib import Path

import datasets
import peer_dpo
import transformers
from setting import DEVICE, EPOCHS, JOB, LONGEST_PAIR, ON_GPU, PAIRS_IN_A_STEP, chosen_chats, serve
from torch.nn.attention import sdpa_kernel
from trl.experimental.gkd import GKDConfig, GKDTrainer

from packtrain.planner.gpu_memory import peak_memory
from packtrain.tools.bench.generation import WITHOUT_CUDNN

HALVED = {"per_device_train_batch_size": PAIRS_IN_A_STEP // 2, "gradient_accumulation_steps": 2}
SETTINGS = peer_dpo.SETTINGS | {"halved": HALVED}


def measure(row):
    inputs, clock = Path(JOB["inputs"]), peer_dpo.Clock()
    pairs = json.loads((inputs / "pairs.json").read_text())
    settings = {"per_device_train_batch_size": PAIRS_IN_A_STEP, "num_train_epochs": EPOCHS, "max_length": LONGEST_PAIR}
    settings |= {"dataloader_num_workers": 2 * ON_GPU, "dataloader_persistent_workers": ON_GPU}  # they tokenise
    settings |= {key: value for word in row["name"].split("+") for key, value in SETTINGS[word].items()}
    arguments = GKDConfig("run", lmbda=0, beta=1, report_to="none", save_strategy="no", disable_tqdm=True, **settings)
    student, teacher = (peer_dpo.load(inputs / name, arguments) for name in ("model", "teacher"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(inputs / "model")
    chats = chosen_chats(pairs["rows"])
    lengths = [len(tokenizer.apply_chat_template(each["messages"])["input_ids"]) for each in chats]
    data = datasets.Dataset.from_list(chats).add_column(arguments.length_column_name, lengths)
    trainer = GKDTrainer(student, teacher, arguments, train_dataset=data, processing_class=tokenizer, callbacks=[clock])
    with sdpa_kernel(WITHOUT_CUDNN):  # its batches have every length, and cuDNN builds a plan for each
        trainer.train()
    speed = len(data) / min(clock.epoch_seconds[1:])
    return {"milliseconds": 1000 * PAIRS_IN_A_STEP / speed, "pairs": len(data), **peak_memory(DEVICE)}


if __name__ == "__main__":
    _ = transformers.Qwen3ForCausalLM  # imported lazily
    serve(measure)
