"""Each reader against matrices that the format's makers packed, and against damaged copies of them."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import models
from layers.quantization.tensor import QuantizedTensor
from tests.models.loading.packed.write import COLUMNS, ROWS, digest
from tests.support.checkpoints import assert_same_logits, padded_batch, small_model
from tests.support.folders import CONFIG, WEIGHTS, edit_json, edit_tensors

MODULE = "model.layers.0.self_attn.k_proj"


def makers_cases():
    for path in sorted(Path(__file__).with_name("packed").glob("*.safetensors")):
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            for case, about in sorted(file.metadata().items()):
                parts = {x.split("/")[1]: file.get_tensor(x) for x in names if x.startswith(f"{case}/")}
                yield f"{path.name.rpartition('-')[0]}/{case}", {**json.loads(about), "parts": parts}


CASES = dict(makers_cases())
GPTQ, V2, AWQ = "gptqmodel/4_bits_gptq", "gptqmodel/4_bits_gptq_v2", "autoawq/in_32"
W4, ZEROS, ORDERED, INT8, FP8_ROWS, NVFP4 = (
    f"compressed-tensors/{case}" for case in ("w4", "w4_zeros", "w4_actorder", "int8", "fp8_rows", "nvfp4")
)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    small_model("qwen3", hidden_size=COLUMNS, head_dim=ROWS // 2, num_hidden_layers=1).save_pretrained(folder)
    return folder


@pytest.fixture
def holding(plain, tmp_path):
    """A checkpoint in which one matrix is that of a case. A part may be given as a function of itself."""

    def save(case, settings=(), **changes):
        folder, parts = shutil.copytree(plain, tmp_path / "model"), CASES[case]["parts"]
        changes = {part: x(parts[part]) if callable(x) else x for part, x in changes.items()}
        stored = {"weight": None, **parts, **changes}
        edit_tensors(folder, {f"{MODULE}.{part}": tensor for part, tensor in stored.items()})
        edit_json(folder / CONFIG, quantization_config=CASES[case]["settings"] | dict(settings))
        return folder

    return save


def assert_holds(folder, case):
    model = models.load(folder)
    weight = model.get_submodule(MODULE).weight
    assert isinstance(weight, QuantizedTensor) and digest(weight.dequantize()) == CASES[case]["digest"]
    return model, weight


def groups_of(*cases, **weights):
    groups = [copy.deepcopy(CASES[case]["settings"]["config_groups"]["group_0"]) for case in cases]
    for group, case in zip(groups, cases, strict=True):
        group |= {"format": CASES[case]["settings"]["format"], "weights": group["weights"] | weights}
    return {"config_groups": {f"group_{i}": group for i, group in enumerate(groups)}}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("unrounded_inputs")
def test_a_matrix_has_exactly_its_makers_values(holding, plain, case):
    model, weight = assert_holds(holding(case), case)
    expanded, ids = models.load(plain), padded_batch(5)[0]
    expanded.load_state_dict(model.state_dict(), assign=True)
    assert_same_logits(model(ids), expanded(ids))
    if weight.order is None:  # which groups of 16 need, to be padded
        assert weight.codes.nbytes == ROWS * COLUMNS * int(weight.code[-1]) // 8


@pytest.mark.parametrize(
    ("case", "settings", "changes"),
    [
        (GPTQ, {"bits": 8, "group_size": 64, "dynamic": {r"+:.*k_proj": {"bits": 4, "group_size": 32}}}, {}),
        (GPTQ, {"desc_act": False}, {"bias": torch.zeros(ROWS).half()}),
        ("auto-gptq/8_bits_in_32", {}, {"g_idx": None}),
        ("auto-gptq/4_bits_in_-1", {}, {"g_idx": None}),
        (AWQ, {"version": "GEMM", "quant_method": "AWQ"}, {}),
        (W4, {"format": "mixed-precision", **groups_of(FP8_ROWS, NVFP4, "compressed-tensors/w8", W4)}, {}),
        (
            W4,
            {},
            {"weight_zero_point": torch.zeros(ROWS, 2).char(), "weight_g_idx": torch.full((COLUMNS,), -1)},
        ),
        (W4, {"sparsity_config": {"format": "dense"}, "transform_config": {}}, {"weight_shape": None}),
        (INT8, {}, {"input_scale": torch.ones(1), "input_zero_point": torch.ones(1).char()}),
        (
            FP8_ROWS,
            {"kv_cache_scheme": {"num_bits": 8}},
            {"k_scale": torch.ones(()), "output_scale": torch.ones(1)},
        ),
        ("compressed-tensors/fp8_whole", {"quant_method": "fp8"}, {"weight_scale": torch.squeeze}),
        ("transformers/whole", {"activation_scheme": "static"}, {"activation_scale": torch.ones(())}),
        ("transformers/e8m0", {}, {"weight_scale_inv": lambda x: x.view(torch.uint8)}),
        ("transformers/blocks", {}, {"weight_scale_inv": torch.Tensor.double}),
    ],
)
def test_variants_as_people_save_them(holding, case, settings, changes):
    assert_holds(holding(case, settings, **changes), case)


@pytest.mark.parametrize(
    ("case", "file", "settings"),
    [
        (V2, "quantize_config.json", {"bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"}),
        (AWQ, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        (W4, CONFIG, {"compression_config": CASES[W4]["settings"]}),
    ],
)
def test_settings_in_their_older_places(holding, plain, case, file, settings):
    folder = holding(case)
    shutil.copy(plain / CONFIG, folder)
    with pytest.raises(
        ValueError, match=rf"{MODULE}\.\w+ is stored as torch.int32, but .* no quantization_config"
    ):
        models.load(folder)
    (folder / file).touch() if file == CONFIG else (folder / file).write_text("{}")
    edit_json(folder / file, **settings)
    assert_holds(folder, case)
    shutil.copy(plain / WEIGHTS, folder)  # as a dequantizer leaves it
    assert torch.equal(*(models.load(x).get_submodule(MODULE).weight for x in (folder, plain)))


def test_the_file_beside_the_config_completes_it(holding):
    folder = holding(V2, {"checkpoint_format": None, "format": None})
    (folder / WEIGHTS).rename(folder / "gptq_model-4bit-32g.safetensors")
    own = {"checkpoint_format": "gptq_v2", "model_file_base_name": "gptq_model-4bit-32g"}
    (folder / "quantize_config.json").write_text(json.dumps(own))
    assert_holds(folder, V2)
    edit_json(folder / CONFIG, quantization_config=CASES[GPTQ]["settings"])
    with pytest.raises(ValueError, match="layout as gptq and as gptq_v2"):
        models.load(folder)


@pytest.mark.parametrize(
    ("case", "settings", "message"),
    [
        (GPTQ, {"quant_method": "hqq"}, "quantized with 'hqq'; only 'fp8', 'gptq'"),
        (GPTQ, {"checkpoint_format": "marlin"}, "GPTQ's layout .* got 'marlin'"),
        (GPTQ, {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ, {"rotation": "hadamard"}, "with rotation"),
        (GPTQ, {"pack_dtype": "int16"}, "got 'int16'"),
        (GPTQ, {"dynamic": {"+:.*": {"bits": 5}}}, "GPTQ's bits .* got 5"),
        (GPTQ, {"dynamic": ["+:.*"]}, "dynamic must map"),
        (GPTQ, {"group_size": 0}, "group_size.* got 0"),
        (AWQ, {"version": "gemv_fast"}, "AWQ's layout .* got 'gemv_fast'"),
        (AWQ, {"backend": "llm-awq"}, "'llm-awq'"),
        (AWQ, {"bits": 8}, "AWQ's bits .* got 8"),
        (W4, {"format": "marlin-24"}, "got 'marlin-24'"),
        (W4, {"format": "dense"}, "got 'dense'"),
        (W4, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "got 'sparse-24-bitmask'"),
        (W4, {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "with transform_config"),
        (W4, groups_of(W4, type="codebook"), "got 'codebook'"),
        (W4, groups_of(W4, type="float", num_bits=6), "num_bits of float weights .* got 6"),
        (W4, {"config_groups": {"W4A16": ["Linear"]}}, "W4A16 in quantization_config must be"),
        ("transformers/blocks", {"weight_block_size": [128]}, r"weight_block_size .* got \[128\]"),
        ("transformers/blocks", {"weight_scale_semantics": "inverse"}, "with weight_scale_semantics"),
    ],
)
def test_other_schemes_are_refused_before_any_weights_are_read(plain, tmp_path, case, settings, message):
    shutil.copy(plain / CONFIG, tmp_path)
    edit_json(tmp_path / CONFIG, quantization_config=CASES[case]["settings"] | settings)
    with pytest.raises(ValueError, match=message):
        models.load(tmp_path)


def test_mlx_is_named_though_its_config_names_no_method(plain, tmp_path):
    shutil.copy(plain / CONFIG, tmp_path)
    edit_json(tmp_path / CONFIG, quantization={"bits": 4}, quantization_config={"bits": 4})
    with pytest.raises(ValueError, match="quantized with 'mlx'"):
        models.load(tmp_path)


@pytest.mark.parametrize("case", [GPTQ, AWQ, ZEROS, ORDERED, FP8_ROWS, NVFP4, "transformers/fp4"])
@pytest.mark.parametrize(
    "damage", [lambda x: torch.cat((x, x)), lambda x: x.view(torch.bool), lambda x: None]
)
def test_each_part_is_checked(holding, case, damage):
    for part, tensor in CASES[case]["parts"].items():
        damaged = damage(tensor)
        if damaged is None and part == "weight_shape":
            continue
        folder = holding(case, **{part: damaged})
        # Without its codes, a matrix is in no format.
        name = "weight" if damaged is None and part in ("qweight", "weight_packed") else part
        with pytest.raises(ValueError, match=rf"{MODULE}\.{name}\b"):
            models.load(folder)
        shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("case", "settings", "changes", "message"),
    [
        (
            GPTQ,
            {},
            {"g_idx": lambda x: x + 1},
            "g_idx must put 32 columns in each of the groups 0 to 1, .* to 2",
        ),
        (GPTQ, {}, {"g_idx": torch.zeros_like}, "g_idx must put 32 columns .* 64 columns"),
        (ORDERED, {}, {"weight_g_idx": lambda x: x - 1}, "weight_g_idx must put .* from -1"),
        (GPTQ, {"bits": 8}, {}, r"qweight must have shape \[16, 32\] .* got torch.int32 of shape \[8, 32\]"),
        (GPTQ, {"dynamic": {".*": {"group_size": 48}}}, {}, "scales fits several"),
        (GPTQ, {}, {"weight": torch.ones(ROWS, COLUMNS)}, "weight and a quantized form"),
        (GPTQ, {"sym": True}, {"qzeros": lambda x: x * 0 - 0x77777778}, "qzeros is in the layout 'gptq_v2'"),
        (V2, {"sym": True}, {"qzeros": lambda x: x * 0 + 0x77777777}, "qzeros is in the layout 'gptq',"),
        (GPTQ, {}, {"bias": torch.ones(ROWS)}, "bias, which a model of this config would not use"),
        (AWQ, CASES[GPTQ]["settings"] | {"version": None}, {}, "qweight must have shape"),
        (W4, {}, {"weight_shape": torch.tensor([32, 60])}, r"weight_shape is \[32, 60\]"),
        (
            W4,
            {},
            {"weight_zero_point": torch.full((ROWS, 2), 8).char()},
            "weight_zero_point must lie in -8 to 7",
        ),
        (W4, {}, {"weight_global_scale": torch.ones(1)}, "weight_global_scale, which"),
        (FP8_ROWS, {}, {"weight_zero_point": torch.ones(ROWS, 1)}, "weight_zero_point must lie in 0 to 0"),
        (FP8_ROWS, groups_of(INT8), {}, "weight is stored as torch.float8_e4m3fn, which fits none"),
        (INT8, {}, {"weight": torch.Tensor.float}, "weight is stored as torch.float32, yet has the scales"),
        ("transformers/blocks", {}, {"weight": lambda x: x.view(torch.float8_e5m2)}, "weight must .*e5m2"),
    ],
)
def test_nothing_is_reinterpreted(holding, case, settings, changes, message):
    with pytest.raises(ValueError, match=rf"{MODULE}\.{message}"):
        models.load(holding(case, settings, **changes))
