"""Takes all the memory that is left on a device, says how much is still free, and takes any that comes free.

python neighbour.py DEVICE. It leaves when its input closes. On "cpu" it only pretends.
"""

import select
import sys

import torch

LEAST_BYTES = 1 << 20  # torch rounds this up to the driver's page, and anything larger to 20 MiB


def take_all(device, held):
    size = 1 << 36
    while size >= LEAST_BYTES:
        try:
            if device == "cpu" and (held or size > LEAST_BYTES):
                raise torch.OutOfMemoryError
            held.append(torch.empty(size, dtype=torch.uint8, device=device))
        except torch.OutOfMemoryError:
            size //= 2


def main(device):
    held = []
    take_all(device, held)
    print(torch.cuda.mem_get_info()[0] if device == "cuda" else 0, flush=True)
    while not select.select([sys.stdin], [], [], 0.5)[0]:
        take_all(device, held)


if __name__ == "__main__":
    main(sys.argv[1])
