"""LoRA adapters in PEFT's format: their files, training with them, and merging them."""
