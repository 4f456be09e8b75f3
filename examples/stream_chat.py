"""Stream a chat reply over gRPC.  Usage: python examples/stream_chat.py [HOST:PORT]"""

import sys

from ullage_client import Client

with Client(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:8001") as client:
    question = [{"role": "user", "content": "What is the capital of France?"}]
    for reply in client.stream(question, temperature=0, max_tokens=32):
        print(reply.text, end="", flush=True)
    print()
