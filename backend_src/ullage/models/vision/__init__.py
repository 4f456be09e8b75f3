"""The image encoder that SmolVLM, Idefics3 and InternVL share."""
