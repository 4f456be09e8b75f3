"""The sampler: two passes over the vocabulary by many programs, then one program for each row."""
