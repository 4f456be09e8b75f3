"""Run by quantization.py, in an environment that has llama-cpp-python.

python llama_logits.py MODEL.gguf IDS.npy LOGITS.npy THREADS
"""

import sys

import numpy as np
from llama_cpp import Llama  # type: ignore[import-not-found]

model_file, ids_file, logits_file, threads = sys.argv[1:]
texts, logits = np.load(ids_file), []
model = Llama(model_file, n_ctx=texts.shape[1], n_threads_batch=int(threads), logits_all=True, verbose=False)
for ids in texts:
    model.reset()
    model.eval(ids.tolist())
    logits.append(model.scores[: len(ids)].copy())
np.save(logits_file, logits)
