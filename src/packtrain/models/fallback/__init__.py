"""The transformers fallback: any causal model, with packed attention and the fused head where checks allow them."""
