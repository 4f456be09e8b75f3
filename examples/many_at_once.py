"""Send prompts together, for the engine to batch.  Usage: python examples/many_at_once.py [HOST:PORT]"""

import asyncio
import sys

from ullage_client import AsyncClient


async def main(url: str) -> None:
    prompts = [f"The capital of {country} is" for country in ("France", "Italy", "Japan", "Egypt")]
    async with AsyncClient(url) as client:
        requests = [
            client.generate(prompt, temperature=0, max_tokens=8, stop=[".", ","]) for prompt in prompts
        ]
        for prompt, reply in zip(prompts, await asyncio.gather(*requests), strict=True):
            print(prompt + reply.text)


asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:8001"))
