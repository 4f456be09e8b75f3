"""Ullage: an LLM inference engine hosted by Triton Inference Server."""
