"""Run by quantization.py, in an environment that has llama-cpp-python.

python llama_logits.py MODEL.gguf IDS.npy LOGITS.npy
"""

import sys

import numpy as np
from llama_cpp import Llama  # type: ignore[import-not-found]

model_file, ids_file, logits_file = sys.argv[1:]
ids = np.load(ids_file).tolist()
model = Llama(model_file, n_ctx=len(ids), logits_all=True, verbose=False)
model.eval(ids)
np.save(logits_file, model.scores[: len(ids)])
