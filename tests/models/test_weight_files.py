"""Every format of weight file is read rightly, and a damaged one is refused by name."""

import copy
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.bare_decoder import build_decoder, load_decoder
from tests.support.weight_files import assert_loads_as, take_tensors, write_shards
from ullage.config.settings import Settings
from ullage.messages.errors import LoadError
from ullage.models.checkpoints import loader, mapped_file
from ullage.models.checkpoints.opening import open_checkpoint
from ullage.models.weights import load_weights

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("single_name", ["model.safetensors", "pytorch_model.bin"])
def test_every_format_loads(copied_case, single_name, count, dtype):
    folder, model = copied_case("gpt2")
    tensors = {name: tensor.to(dtype) for name, tensor in take_tensors(folder).items()}
    write_shards(folder, tensors, single_name, count)
    assert_loads_as(folder, copy.deepcopy(model).to(dtype).float())


def test_pickled_views_and_transposes_load(copied_case):
    folder, model = copied_case("llama2")
    tensors = take_tensors(folder)
    for index, (name, tensor) in enumerate(tensors.items()):
        padded = torch.cat([tensor + 1, tensor], dim=-1)[..., tensor.shape[-1] :]
        tensors[name] = padded if index % 2 else tensor.t().contiguous().t()
    torch.save(tensors, folder / "pytorch_model.bin")
    assert_loads_as(folder, model)


def test_a_tensor_in_two_shards_is_refused(copied_case):
    folder, _ = copied_case("llama2")
    first, second = write_shards(folder, take_tensors(folder), "model.safetensors", 2)
    save_file(load_file(first) | load_file(second), folder / "both")
    (folder / "both").replace(second)
    with pytest.raises(LoadError, match=f"in both .*{first.name} and .*{second.name}"):
        load_decoder(folder)


@pytest.mark.parametrize("after_opening", [False, True])
@pytest.mark.parametrize("single_name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "has no|cannot be read"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:20]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_text("<html>Sign in</html>"), "damaged"),
        (lambda path: path.write_text(LFS_POINTER), "Git LFS pointer"),
    ],
)
def test_a_bad_shard_is_named(copied_case, single_name, damage, cause, after_opening):
    folder, _ = copied_case("llama2")
    _, shard, _ = write_shards(folder, take_tensors(folder), single_name, 3)
    settings = Settings(model=str(folder))
    checkpoint = open_checkpoint(settings)
    damage(shard)
    with pytest.raises(LoadError, match=cause) as refusal:
        load_weights(build_decoder(checkpoint.decoder), checkpoint) if after_opening else open_checkpoint(
            settings
        )
    assert shard.name in str(refusal.value)


def test_an_index_cannot_name_files_outside_the_model(copied_case):
    folder, _ = copied_case("llama2")
    (folder / "model.safetensors").rename(folder.parent / "other.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(LoadError, match="outside the model's folder"):
        load_decoder(folder)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)


def test_code_in_a_pickle_is_not_run(copied_case):
    folder, _ = copied_case("llama2")
    torch.save(take_tensors(folder) | {"extra": MakesFolder(folder / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(LoadError, match=r"pytorch_model\.bin .* more than tensors"):
        load_decoder(folder)
    assert not (folder / "ran").exists()


def repack(folder, compression, **replaced):
    torch.save(take_tensors(folder), folder / "saved")
    with (
        zipfile.ZipFile(folder / "saved") as saved,
        zipfile.ZipFile(folder / "pytorch_model.bin", "w") as packed,
    ):
        for name in saved.namelist():
            packed.writestr(name, replaced.get(Path(name).name) or saved.read(name), compression)


def test_a_pickle_repacked_without_compression_loads(copied_case):
    folder, model = copied_case("llama2")
    repack(folder, zipfile.ZIP_STORED)
    assert_loads_as(folder, model)


@pytest.mark.parametrize(
    ("compression", "replaced"), [(zipfile.ZIP_DEFLATED, {}), (zipfile.ZIP_STORED, {"byteorder": "big"})]
)
def test_a_compressed_or_big_endian_pickle_is_refused_rather_than_misread(copied_case, compression, replaced):
    folder, _ = copied_case("llama2")
    repack(folder, compression, **replaced)
    with pytest.raises(LoadError, match=r"pytorch_model\.bin is not tensors .* safetensors"):
        load_decoder(folder)


@pytest.mark.parametrize(
    "state",
    [[torch.ones(2)], {"step": 3}, {"a": torch.eye(2).to_sparse()}, {"a": torch.ones(2, device="meta")}],
    ids=["list", "number", "sparse", "meta"],
)
def test_a_pickle_of_anything_but_named_dense_tensors_is_refused(tmp_path, state):
    torch.save(state, tmp_path / "pytorch_model.bin")
    with pytest.raises(LoadError, match=r"pytorch_model\.bin is not tensors"):
        loader.WeightFiles(tmp_path, ["pytorch_model.bin"])


def edit_header(path, edit):
    content = path.read_bytes()
    data_start = 8 + int.from_bytes(content[:8], "little")
    header = edit(content[8:data_start])
    path.write_bytes(len(header).to_bytes(8, "little") + header + content[data_start:])


def test_tensors_that_overlap_are_refused(copied_case):
    def overlap(text):
        header = json.loads(text)
        header["model.layers.0.mlp.up_proj.weight"] = header["model.layers.0.mlp.gate_proj.weight"]
        return json.dumps(header).encode()

    folder, _ = copied_case("llama2")
    edit_header(folder / "model.safetensors", overlap)
    with pytest.raises(LoadError, match=r"model\.safetensors .* damaged .*offset"):
        open_checkpoint(Settings(model=str(folder)))


def test_tensors_need_not_be_aligned_in_their_file(copied_case):
    folder, model = copied_case("llama2")
    edit_header(folder / "model.safetensors", lambda text: text + b" ")
    assert_loads_as(folder, model)


def replace_with_copy(path):
    Path(shutil.copyfile(path, path.with_name("new"))).replace(path)


@pytest.mark.parametrize("single_name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda path: os.truncate(path, 100), "truncated or replaced"),
        (replace_with_copy, "truncated or replaced"),
        (Path.unlink, "cannot be read"),
    ],
)
def test_a_file_that_changes_between_slabs_is_named(tmp_path, single_name, change, cause):
    (path,) = write_shards(tmp_path, {"a": torch.ones(2048, 1024)}, single_name, 1)
    os.utime(path, (0, 0))
    wanted = loader.WeightSlice(
        name="a",
        shape=(2048, 1024),
        rows=range(2048),
        columns=range(1024),
        write=lambda offset, slab: change(path),
        held_format=torch.float32,
    )
    with pytest.raises(LoadError, match=f"{single_name} .*{cause}"):
        loader.WeightFiles(tmp_path, [single_name]).load([wanted], unused=[])


def test_a_header_is_not_parsed_again_for_each_tensor(saved_case, monkeypatch):
    opened = Mock(wraps=mapped_file.safe_open)
    monkeypatch.setattr(mapped_file, "safe_open", opened)
    load_decoder(saved_case("llama2")[0])
    assert opened.call_count == 1


CHECK_FILES = """
import sys
from ullage.config.settings import Settings
from ullage.models.checkpoints.opening import open_checkpoint

print(*open_checkpoint(Settings(model=sys.argv[1])).weight_files, "torch" in sys.modules)
"""


@pytest.mark.parametrize("single_name", ["model.safetensors", "pytorch_model.bin"])
def test_files_are_checked_without_torch(copied_case, single_name):
    folder, _ = copied_case("llama2")
    write_shards(folder, take_tensors(folder), single_name, 1)
    output = subprocess.check_output([sys.executable, "-c", CHECK_FILES, folder], text=True)
    assert output.split() == [single_name, "False"]
