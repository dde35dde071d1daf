"""From documents to examples: the tokenizer, the loss masks and the length limit."""
