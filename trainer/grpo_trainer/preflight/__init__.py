"""The checks that need the data, the tokenizer and the sandbox, but no GPU."""
