"""From documents to examples: the chat template, the tokenizer and the length limit."""
