"""Peak memory of `packtrain export` on a model of four shards, with 23 GB of scratch. See docs/performance.md."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAYERS, RANK = 12, 16
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_model(folder):
    """Llama-3.1-8B with fewer layers, and an adapter for it."""
    import torch
    import transformers

    from packtrain.models.peft.files import DOWN, UP, AdapterConfig, key_of
    from packtrain.storage.tensor_files import Chunked, write_tensors
    from packtrain.tools.bench.workloads import WORKLOADS

    def random(*shape):
        return Chunked(shape, torch.bfloat16, lambda span: 0.02 * torch.randn(span.stop - span.start, *shape[1:]))

    config = transformers.AutoConfig.for_model(**WORKLOADS["lora8b"].shape | {"num_hidden_layers": LAYERS})
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in transformers.LlamaForCausalLM(config).state_dict().items()}
    config.save_pretrained(folder / "base")
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder / "base")
    write_tensors(folder / "base", "model", {name: random(*shape) for name, shape in shapes.items()})

    lora = {}
    for name, shape in shapes.items():
        if (module := name.removesuffix(".weight")).endswith("_proj"):
            lora |= {module + DOWN: random(RANK, shape[1]), module + UP: random(shape[0], RANK)}
    (folder / "adapter").mkdir()
    write_tensors(folder / "adapter", "adapter_model", {key_of(name, has_rows=False): lora[name] for name in lora})
    AdapterConfig(base_model_name_or_path=str(folder / "base"), r=RANK).write(folder / "adapter")
    print(f"largest tensor: {2 * max(shape.numel() for shape in shapes.values()) / 2**20:,.0f} MiB", flush=True)


def peak_mebibytes(*arguments):
    """Resident, so the pages of mapped files count."""
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return usage.ru_maxrss / 1024


def main():
    with tempfile.TemporaryDirectory() as scratch:
        # In a process of its own, since a child's peak starts at its parent's.
        subprocess.run([sys.executable, __file__, "--write", scratch], check=True)
        idle, out = peak_mebibytes("-c", "import packtrain.tools.export"), Path(scratch, "out")
        print(f"idle process: {idle:,.0f} MiB")
        for source, dtype in (("adapter", "bfloat16"), ("base", "float16"), ("adapter", "float32")):
            started, flags = time.perf_counter(), ["--output-dir", out, "--dtype", dtype]
            peak = peak_mebibytes("-m", "packtrain", "export", Path(scratch, source), *flags)
            sizes = [path.stat().st_size for path in out.glob("*.safetensors")]
            print(
                f"{source} to {dtype}: {len(sizes)} shards, {sum(sizes) / 1e9:.1f} GB, "
                f"the largest {max(sizes) / 1e9:.2f} GB; {peak - idle:,.0f} MiB above idle, "
                f"{time.perf_counter() - started:.0f} s",
                flush=True,
            )
            shutil.rmtree(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", type=Path, metavar="FOLDER", help="only write the model and its adapter there")
    if folder := parser.parse_args().write:
        write_model(folder)
    else:
        main()
