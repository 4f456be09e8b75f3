"""Recurrent layers: a convolution, then one step for each decode and tiles of tokens for each prompt."""
