"""The fallback: any causal model of transformers, with packed attention and the fused head where they check out."""
