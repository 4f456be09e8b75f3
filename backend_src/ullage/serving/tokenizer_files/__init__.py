"""Tokenizer files as they are published, read with none of their publishers' code."""
