"""Quantised copies of a float checkpoint, packed and unpacked again by the formats' own libraries.

Each `write_*` takes the float checkpoint's folder and a new one. In the new one's `unpacked` folder it leaves
the same weights in floats, for `unpacked_model`. See `quantized_exports.py` for auto-round and ModelOpt.
"""

import json
import re
import shutil
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.families import CASES, edit_json
from tests.support.tiny import save_tiny

WEIGHTS = "model.safetensors"
ROUTERS = [r"re:.*\.(gate|router|shared_expert_gate)$"]
# Groups of 32 divide every width.
_WIDTHS = {
    "intermediate_size": 96,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
    "moe_shared_expert_intermediate_size": 96,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
}


def save_floats(folder, case, **changes):
    """One of `families.CASES`, in a shape that can be quantised."""
    model_type, config = CASES[case]
    widths = {key: width for key, width in _WIDTHS.items() if key in config}
    return save_tiny(folder, model_type, **json.loads(json.dumps(config)) | widths | changes)


def unpacked_model(folder, model_class=AutoModelForCausalLM):
    model, report = model_class.from_pretrained(
        folder / "unpacked", dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model.eval()


def save_beside(source, folder, tensors, **config):
    """`source` with other tensors, and other keys in its config."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / WEIGHTS)
    edit_json(folder / "config.json", **config)


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    edit(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / WEIGHTS)


def shuffled_columns(count):
    """An activation order. Matrices of one width have the same, as those that read one input do."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(count))


# compressed-tensors


def compressed_group(preset, targets=("Linear",), **weights):
    """One of the library's presets, with changes to how it quantises weights."""
    from compressed_tensors.quantization import preset_name_to_scheme

    group = preset_name_to_scheme(preset, list(targets)).model_dump()
    return group | {"weights": group["weights"] | weights}


def write_compressed(source, folder, *groups, ignore=("lm_head", *ROUTERS), **config):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    floats = load_file(source / WEIGHTS)
    model = _as_modules(floats)
    groups = {f"group_{index}": group for index, group in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore), **config))
    quantized = {name: each for name, each in model.named_modules() if hasattr(each, "weight_scale")}
    for module in quantized.values():
        _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    others = {
        name: tensor for name, tensor in floats.items() if name.removesuffix(".weight") not in quantized
    }
    save_beside(source, folder, others | model.state_dict())
    compressor.update_config(folder)
    unpacked = {f"{name}.weight": _decompressed(module) for name, module in quantized.items()}
    save_beside(source, folder / "unpacked", floats | unpacked)


def reorder_compressed(folder, bits=4, group_size=32):
    """Give it an activation order, as versions of the library that had `weight_g_idx` stored one."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    orders = {}

    def reorder(tensors):
        for name in [name.removesuffix("_packed") for name in tensors if name.endswith("_packed")]:
            codes = unpack_from_int32(tensors[f"{name}_packed"], bits, tensors[f"{name}_shape"])
            order = orders[name] = shuffled_columns(codes.shape[1])
            tensors[f"{name}_packed"] = pack_to_int32(codes[:, order], bits)
            tensors[f"{name}_g_idx"] = (order // group_size).int()

    edit_tensors(folder, reorder)
    edit_tensors(
        folder / "unpacked",
        lambda tensors: tensors.update({name: tensors[name][:, order] for name, order in orders.items()}),
    )
    described = json.loads((folder / "config.json").read_text())["quantization_config"]
    described["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    edit_json(folder / "config.json", quantization_config=described)


def _as_modules(tensors):
    """A module for each stored matrix, so that experts are linear layers, as llm-compressor makes them."""
    root = torch.nn.Module()
    for name, weight in tensors.items():
        if weight.ndim == 2 and name.endswith(".weight"):
            *parents, leaf, _ = name.split(".")
            parent = root
            for part in parents:
                if not hasattr(parent, part):
                    parent.add_module(part, torch.nn.Module())
                parent = getattr(parent, part)
            is_table = "embed" in leaf
            module = (
                torch.nn.Embedding(*weight.shape) if is_table else torch.nn.Linear(*weight.T.shape, False)
            )
            module.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
            parent.add_module(leaf, module)
    return root


@torch.no_grad()
def _calibrate(module):
    """Scales from each group's range, which is all that llm-compressor's simplest observer gives."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments, weight = module.quantization_scheme.weights, module.weight
    rows = len(weight) if arguments.strategy == "tensor" else 1
    block = arguments.block_structure or (rows, arguments.group_size or weight.shape[1])
    lowest, highest = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None].float(), block, ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    whole = generate_gparam(weight.min(), weight.max()) if hasattr(module, "weight_global_scale") else None
    scale, zero = calculate_qparams(lowest, highest, arguments, whole)
    found = {"weight_scale": scale, "weight_zero_point": zero, "weight_global_scale": whole}
    for name, parameter in module.named_parameters():
        if name != "weight":
            parameter.copy_(found[name].view_as(parameter) if name in found else torch.ones(()))


def _decompressed(module):
    """Through the library's pieces, in float32: its own `decompress` rounds to the scales' type."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    scheme, state = module.quantization_scheme, module.state_dict()
    if "weight_global_scale" in state:
        rows, pairs = state["weight_packed"].shape
        codes = unpack_fp4_from_uint8(state["weight_packed"], rows, 2 * pairs).float()
        scale, whole = state["weight_scale"].float(), state["weight_global_scale"]
        return dequantize(codes, scale, args=scheme.weights, global_scale=whole)
    if state["weight_scale"].is_floating_point():
        state["weight_scale"] = state["weight_scale"].float()
    return BaseCompressor.get_value_from_registry(scheme.format).decompress(state, scheme)["weight"].float()


# transformers' own formats


def write_fp8(source, folder, block=(32, 32), scale_format="float", left_out=("lm_head",)):
    """By block, or with `block=None` by tensor. A matrix that the blocks do not divide stays in floats."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(
        weight_block_size=block, scale_fmt=scale_format, modules_to_not_convert=list(left_out)
    )
    quantizer = SimpleNamespace(quantization_config=config)
    stored, unpacked = load_file(source / WEIGHTS), load_file(source / WEIGHTS)
    for name, weight in list(stored.items()):
        if re.search(r"proj(_\w+)?\.weight$|\.w\d\.weight$|experts\.\w+_proj$", name):
            parts = Fp8Quantize(quantizer).convert({name: weight})
            stored |= parts
            if len(parts) == 2:
                unpacked[name] = Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)
    save_beside(source, folder, stored, quantization_config=config.to_dict())
    save_beside(source, folder / "unpacked", unpacked)


def write_mxfp4(source, folder):
    """gpt-oss's layout. transformers unpacks it, but packs only on a GPU, so compressed-tensors packs."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    scheme = preset_name_to_scheme("MXFP4A16", ["Linear"])
    compressor = BaseCompressor.get_value_from_registry("mxfp4-pack-quantized")
    stored, unpacked = load_file(source / WEIGHTS), load_file(source / WEIGHTS)
    for name in [name for name in stored if re.search(r"experts\.\w+_proj$", name)]:
        stack = stored.pop(name).mT
        weight = stack.flatten(0, 1)
        scale, _ = calculate_qparams(*weight.unflatten(1, (-1, 32)).aminmax(dim=2), scheme.weights)
        parts = compressor.compress({"weight": weight, "weight_scale": scale}, scheme)
        blocks = stored[f"{name}_blocks"] = parts["weight_packed"].view(*stack.shape[:2], -1, 16)
        scales = stored[f"{name}_scales"] = parts["weight_scale"].view(blocks.shape[:3])
        unpacked[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_beside(source, folder, stored, quantization_config={"quant_method": "mxfp4"})
    save_beside(source, folder / "unpacked", unpacked)
