"""OpenAI's HTTP API in front of Triton. Run it with `python -m ullage_client.gateway`."""
