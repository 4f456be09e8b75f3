"""Time to the first token about a picture: SmolVLM over Triton, against transformers in this process."""

import random
import time
from io import BytesIO
from pathlib import Path

import torch
import transformers
from PIL import Image

from benchmarks.ratios import report_ratio
from benchmarks.soak_server import private_server
from ullage_client import Client

_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_MESSAGES = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}]
_ROUND_COUNT = 2


def _new_picture() -> bytes:
    """Five tiles, none of them cached."""
    file = BytesIO()
    Image.frombytes("RGB", (640, 160), random.randbytes(3 * 640 * 160)).save(file, "PNG")
    return file.getvalue()


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL)
    tiler = transformers.Idefics3ImageProcessorPil.from_pretrained(_MODEL)
    processor = transformers.Idefics3Processor(tiler, tokenizer, image_seq_len=64)
    text = tokenizer.apply_chat_template(_MESSAGES, add_generation_prompt=True, tokenize=False)
    # Without bfloat16 instructions, float32 is by far its fastest type.
    model = transformers.AutoModelForImageTextToText.from_pretrained(_MODEL, dtype=torch.float32)

    def theirs() -> float:
        file, started = _new_picture(), time.perf_counter()
        inputs = processor(text=text, images=[Image.open(BytesIO(file))], return_tensors="pt")
        model.generate(**inputs, do_sample=False, max_new_tokens=1)
        return time.perf_counter() - started

    log_path = Path("build/benchmarks/images.log")
    with (
        private_server(_MODEL, ["--max-model-len=2048"], log_path) as server,
        Client(server.urls["grpc"]) as client,
    ):

        def ours() -> float:
            file, started = _new_picture(), time.perf_counter()
            client.generate(_MESSAGES, images=[file], temperature=0, max_tokens=1)
            return time.perf_counter() - started

        theirs()  # its first call also pays for torch's own warm-up
        report_ratio("Seconds to the first token, Ullage / transformers", ours, theirs, _ROUND_COUNT)


if __name__ == "__main__":
    main()
