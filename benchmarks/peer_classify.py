"""Times transformers' `Trainer` for compare.py: a warm epoch of texts that are tokenised ahead and grouped by length.

It has bf16 autocast, SDPA and fused AdamW. `compile` adds `torch.compile`.
"""

from pathlib import Path

import torch
import transformers
from labelled import STEPS, texts_in_a_step, write_job
from setting import DEVICE, EPOCHS, ON_GPU, serve
from trainer_clock import Clock

from packtrain.planner.gpu_memory import empty_cache, peak_memory


def measure(row):
    torch.compiler.reset()
    empty_cache(DEVICE)
    folder, batch_size, clock = Path(row["group"]), texts_in_a_step(row), Clock()
    rows = write_job(folder, batch_size)
    model = transformers.BertForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    arguments = transformers.TrainingArguments(
        "run",
        per_device_train_batch_size=batch_size,
        num_train_epochs=EPOCHS,
        train_sampling_strategy="group_by_length",
        optim="adamw_torch_fused",
        bf16=ON_GPU,
        use_cpu=not ON_GPU,
        torch_compile="compile" in row["name"],
        dataloader_num_workers=4 * ON_GPU,
        dataloader_persistent_workers=ON_GPU,
        logging_nan_inf_filter=False,  # which would wait for the GPU in each step
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    data = [{**tokenizer(each["text"]), "label": each["label"]} for each in rows]
    collator = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8)
    transformers.Trainer(model, arguments, data_collator=collator, train_dataset=data, callbacks=[clock]).train()
    return {
        "milliseconds": 1000 * min(clock.epoch_seconds[1:]) / STEPS,
        "trained_parameters": model.num_parameters(only_trainable=True),
        **peak_memory(DEVICE),
    }


if __name__ == "__main__":
    _ = transformers.Trainer, transformers.BertForSequenceClassification  # imported lazily
    serve(measure)
