"""Writes weight files for the loader's tests, and reads them back."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.bare_decoder import load_decoder, oracle_logits, random_ids, run_decoder
from tests.support.tiny import TINY_VOCAB_SIZE
from ullage.models.checkpoints import loader

IDS = random_ids(40, TINY_VOCAB_SIZE)


def assert_loads_as(folder, model):
    logits = run_decoder(load_decoder(folder), IDS)
    torch.testing.assert_close(logits, oracle_logits(model, IDS), rtol=0, atol=1e-4)


def take_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def write_shards(folder, tensors, single_name, count):
    stem, suffix = single_name.split(".")
    names = (
        [f"{stem}-{i + 1:05}-of-{count:05}.{suffix}" for i in range(count)] if count > 1 else [single_name]
    )
    weight_map = {key: names[index % count] for index, key in enumerate(tensors)}
    for name in names:
        part = {key: value for key, value in tensors.items() if weight_map[key] == name}
        (save_file if suffix == "safetensors" else torch.save)(part, folder / name)
    if count > 1:
        (folder / f"{single_name}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return [folder / name for name in names]


def read_slice(files, name, shape, rows, columns, target, **fields):
    def write(offset, slab):
        target[offset : offset + len(slab)] = slab

    wanted = loader.WeightSlice(
        name=name, shape=shape, rows=rows, columns=columns, write=write, held_format=target.dtype, **fields
    )
    files.load([wanted], unused=["*"])
    return target
