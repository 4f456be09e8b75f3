"""A conversation is read, and then fitted to what the model's chat template accepts."""
