"""BERT-like encoders, on transformers' own layers with packed bidirectional attention."""
