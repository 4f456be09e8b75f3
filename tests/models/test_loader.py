"""Each parameter is filled exactly once, or the load stops and says where."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.bare_decoder import build_decoder, load_decoder, run_decoder
from tests.support.families import CASES, FAMILY_CASES, edit_json
from tests.support.weight_files import IDS, assert_loads_as, read_slice, take_tensors, write_shards
from ullage.config.settings import Settings
from ullage.messages import progress
from ullage.messages.errors import LoadError
from ullage.models.checkpoints import loader
from ullage.models.checkpoints.opening import open_checkpoint
from ullage.models.weights import load_weights


def edit_tensors(folder, changes):
    tensors = take_tensors(folder) | changes
    save_file(
        {name: value for name, value in tensors.items() if value is not None}, folder / "model.safetensors"
    )


@pytest.mark.parametrize("name", ["phi3", "gpt2", "deepseek_v3", "gpt_oss", "nemotron_h"])
def test_slabs_need_not_line_up_with_anything(saved_case, monkeypatch, name):
    monkeypatch.setattr(loader, "SLAB_ELEMENTS", 450)
    assert_loads_as(*saved_case(name))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("single_name", ["model.safetensors", "pytorch_model.bin"])
def test_a_slice_of_one_expert_is_read_from_a_stack(tmp_path, monkeypatch, single_name, transposed):
    monkeypatch.setattr(loader, "SLAB_ELEMENTS", 10)
    experts = torch.randn(3, 8, 6)
    write_shards(tmp_path, {"experts": experts.mT.contiguous() if transposed else experts}, single_name, 1)
    files = loader.WeightFiles(tmp_path, [single_name])
    rectangle = ("experts", (8, 6), range(1, 8), range(2, 5), torch.zeros(7, 3))
    for index in range(3):
        read = read_slice(files, *rectangle, transposed=transposed, expert=(index, 3))
        assert torch.equal(read, experts[index, 1:8, 2:5])
    with pytest.raises(LoadError, match=r"'experts' .* has shape \[3, .* implies \[4, "):
        read_slice(files, *rectangle, transposed=transposed, expert=(0, 4))


@pytest.mark.parametrize("name", CASES)
def test_every_stored_number_is_written_exactly_once(saved_case, name):
    folder, _ = saved_case(name)
    checkpoint = open_checkpoint(Settings(model=str(folder)))
    buffers = []

    def reserve(buffer_name, shape, dtype):
        buffers.append(torch.zeros(shape, dtype=dtype))
        return buffers[-1]

    spec = checkpoint.decoder
    decoder = build_decoder(spec, reserve=reserve)
    load_weights(decoder, checkpoint)
    held = sum(int(buffer.count_nonzero()) for buffer in buffers)
    held -= sum(int(table.count_nonzero()) for table, _ in decoder.constants.values())
    held -= sum(spec.hidden_size - 1 for layer in spec.layers if layer.scale_name)  # it fills a whole row
    stored = sum(int(tensor.count_nonzero()) for tensor in load_file(folder / "model.safetensors").values())
    assert held == stored - (spec.first_position_row or 0) * spec.hidden_size


@pytest.mark.parametrize("kept", [["model.embed_tokens"], ["lm_head"], ["model.embed_tokens", "lm_head"]])
def test_tied_embeddings_load_under_either_name_or_both(copied_case, kept):
    folder, model = copied_case("qwen2")
    table = {f"{name}.weight": model.lm_head.weight.detach().clone() for name in kept}
    edit_tensors(folder, {"model.embed_tokens.weight": None} | table)
    assert_loads_as(folder, model)


def test_a_tied_head_that_differs_from_the_embedding_is_refused(copied_case):
    folder, _ = copied_case("llama2")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    with pytest.raises(LoadError, match=r"'lm_head\.weight' .* differs .* tie_word_embeddings"):
        load_decoder(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("lm_head.weight", None, "lack"),
        ("model.embed_tokens.weight", None, "lack"),
        ("model.layers.1.mlp.up_proj.weight", None, "lack"),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(64), "no place"),
        ("model.layers.2.input_layernorm.weight", torch.ones(64), "no place"),
        ("model.layers.0.mlp.down_proj.weight", torch.ones(96, 64), "shape [96, 64]"),
        ("model.norm.weight", torch.ones(1, 64), "shape [1, 64]"),
        ("model.layers.0.mlp.down_proj.weight", torch.ones(64, 96, dtype=torch.int8), "is I8"),
        ("model.layers.0.mlp.down_proj.weight", torch.full((64, 96), -1e5), "float16 cannot hold"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(copied_case, name, tensor, cause):
    folder, _ = copied_case("llama2")
    edit_tensors(folder, {name: tensor})
    with pytest.raises(LoadError) as refusal:
        load_decoder(folder, weight_dtype=torch.float16)
    assert name in str(refusal.value) and cause in str(refusal.value)


@pytest.mark.parametrize("name", FAMILY_CASES)
def test_dummy_weights_need_only_a_config_and_repeat(saved_case, tmp_path, name):
    shutil.copy(saved_case(name)[0] / "config.json", tmp_path)
    first, second = (run_decoder(load_decoder(tmp_path, {"load_format": "dummy"}), IDS) for _ in range(2))
    assert torch.equal(first, second)
    assert first.std() > 0.05


def test_a_rope_table_is_the_same_whatever_the_context(saved_case):
    folder, _ = saved_case("qwen2")
    ((short, _),), ((long, _),) = (
        load_decoder(folder, max_context=n).constants.values() for n in (1031, 2048)
    )
    assert torch.equal(short, long[:1031])


def test_progress_is_logged_up_to_the_last_byte(saved_case, capsys, caplog, monkeypatch):
    folder, _ = saved_case("llama2")
    capsys.readouterr()
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    with caplog.at_level("INFO", progress.logger.name):
        load_decoder(folder)
    lines = [record.getMessage() for record in caplog.records if record.name == progress.logger.name]
    assert lines[0].startswith("Loading weights (")
    assert lines[-1] == "Loading weights: 100%"
    assert not capsys.readouterr().out
