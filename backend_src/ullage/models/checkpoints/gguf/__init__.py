"""GGUF, llama.cpp's format: a model's config, tokenizer and weights in one file."""
