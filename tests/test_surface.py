"""What has been released keeps working: a name may be added here, but none may leave or change."""

import inspect

import pytest

import explorer
from explorer import autograd, init, linalg, nn, zoo

LAYERS_BY_RANK = "Conv{}D Conv{}DTranspose MaxPool{}D AvgPool{}D GlobalMaxPool{}D GlobalAvgPool{}D"
NAMES = {
    explorer: """Explorer ExplorerError FloatFormat Plan Precision apply array autograd cpu demo gpu
        init linalg load load_ipython_extension nd nn zoo""",
    nn: """Activation BatchNorm Block Dense Dropout ELU Embedding Flatten GELU GRU GRUCell GroupNorm
        HybridBlock HybridLambda HybridSequential InstanceNorm LSTM LSTMCell Lambda LayerNorm
        LeakyReLU PReLU Parameter RNN RNNCell SELU Sequential Swish SymbolBlock Tensor """
    + " ".join(LAYERS_BY_RANK.replace("{}", rank) for rank in "123"),
    autograd: "backward grad is_recording is_training pause predict_mode record train_mode",
    init: "Constant Initializer MSRAPrelu Normal One Orthogonal Uniform Xavier Zero seed",
    linalg: "gelqf gemm2",
    zoo: "get_model get_model_list",
}

SIGNATURES = """
load(model, checkpoint=None, *, inputs=None, labels=None, calibration=None, outputs=None, \
target=None, metric=None, device='auto', reference=None, cache_bytes=None, revision=None)
demo(*, device='auto')
apply(plan, module, checkpoint=None, *, inputs=None)
Explorer.set(pattern, dtype=None, *, weights=None, inputs=None, group_size=None)
Explorer.calibrate(percentile=100)
Explorer.refine()
Explorer.run(*, client=None)
Explorer.fix(headroom=2)
Explorer.sensitivity(formats=('float16', 'bfloat16', 'int8', 'int4'), *, exact=False, \
objective=None, client=None)
Explorer.search(formats=None, *, max_drift=None, max_kl=None, max_accuracy_drop=None, \
max_metric_drop=None, max_bytes=None, pinned=(), minimize='bytes', target=None, validate=None, \
validate_labels=None, headroom=2, refine=False, client=None)
Explorer.generate(prompt, max_new_tokens=64)
Explorer.detail(layer)
Explorer.changes(count=8)
Explorer.plot(kind, layer=None)
Explorer.keep(name)
Explorer.export(path, *, overwrite=False)
Explorer.report(path, *, overwrite=False)
FloatFormat(*, exponent_bits, mantissa_bits)
Precision(dtype=None, weights=None, inputs=None, *, group_size=None)
Plan.set(pattern, dtype=None, *, weights=None, inputs=None, group_size=None)
Plan.updated(changes)
Plan.save(path, *, overwrite=False)
Plan.load(path)
array(source_array, ctx=None, dtype=None)
autograd.record(train_mode=True)
zoo.get_model(name, *, pretrained=False, ctx=None, **options)
nn.Block.initialize(init=None, ctx=None, verbose=False, force_reinit=False)
nn.Block.cast(dtype)
nn.Block.collect_params(select=None)
nn.Block.save_parameters(filename, deduplicate=False, *, overwrite=False)
nn.Block.load_parameters(filename, ctx=None, allow_missing=False, ignore_extra=False, \
cast_dtype=False, dtype_source='current')
nn.Block.export(path, epoch=0, remove_amp_cast=True, *, overwrite=False)
nn.SymbolBlock.imports(symbol_file, input_names, param_file=None, ctx=None, allow_missing=False, \
ignore_extra=False)
nn.Tensor.backward(out_grad=None, retain_graph=False, train_mode=True)
""".strip().splitlines()

# By an expression that gives one.
MEMBERS = {
    "ex": """calibrate changes close code detail device export fix keep kept layers plan plot report
        reset run search sensitivity set undo wait pin pinned unpin rename_kept delete_kept
        refine target generate kv_cache""",
    "ex.plan": "calibration get items keys kv_cache load save set target upcasts updated values",
    "ex.plan.calibration": "fingerprint outputs percentile ranges refinement",
    "ex.plan['head']": "dtype inputs weights",
    "ex.plan['head'].dtype": """exponent_bits mantissa_bits bits max smallest_normal
        smallest_subnormal name""",
    "ex.plan['head'].weights": "name",
    "result": """accuracy agreement cosine device drift findings inference kl_divergence layers
        measured memory metric notes outputs plan recomputed reference reference_accuracy
        reference_memory reference_metric seconds to_csv to_dataframe output_drifts unmeasured
        drift_range accuracy_range samples kl_p99 perplexity reference_perplexity""",
    "result.layers['head']": """absmax bytes clipped drift dtype effective headroom inherited kind
        measured nans output_bytes overflows own precision refined shape""",
    "result.memory": "activations parameters kv_cache kv_cache_per_token",
    "result.findings[0]": "count harmless kind layer message others",
    "found": "drifts frontier met notes plan result runs uniform bounds estimates held_out runtime",
    "found.uniform[0]": "bytes drift kl label plan",
    "ex.detail('head')": "activations axis channels weights",
    "ex.detail('head').weights": "counts largest zeros",
    "ex.detail('head').channels[0]": "drift index largest share",
    "ex.changes()[0]": "after before differs drift input label output sample",
    "ex.export(folder / 'm.safetensors')": """bytes drift dtypes loads_in_onnxruntime notes opset
        paths harmful runtime""",
    "explorer.nn.Block()": """apply cast collect_params export forward hybridize initialize
        load_parameters name name_scope params prefix register_child reset_ctx save_parameters
        zero_grad""",
    "explorer.nn.Parameter()": """cast data dtype grad grad_req init initialize list_ctx list_data
        list_grad lr_mult name reset_ctx set_data shape wd_mult zero_grad""",
}
# The engine reads these of the same objects. They are not in the manual, and may change.
INTERNAL = {
    "ex.plan": "differences select",
    "ex.plan['head'].dtype": "arithmetic bytes dtype holds is_native",
    "ex.plan['head'].weights": """block changes element granularity has_blocks is_scaled is_static
        key resizable rules scale for_inputs has_zero_point per_token super_block
        super_block_bytes""",
    "result.findings[0]": "violation",
    "found.uniform[0]": "description error",
}


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    ex = explorer.demo(device="cpu")
    found = ex.search(["float16"], max_drift=0.01)
    ex.set("*", "float_e3m10", weights="int8")
    folder = tmp_path_factory.mktemp("surface")
    return {"explorer": explorer, "ex": ex, "result": ex.run(), "found": found, "folder": folder}


@pytest.mark.parametrize("module", NAMES, ids=lambda module: module.__name__)
def test_module_exports_just_its_released_names(module):
    assert sorted(module.__all__) == sorted(NAMES[module].split())
    assert all(hasattr(module, name) for name in module.__all__)


@pytest.mark.parametrize("released", SIGNATURES, ids=lambda text: text.partition("(")[0])
def test_signature_is_as_released(released):
    name = released.partition("(")[0]
    parameters = inspect.signature(eval(f"explorer.{name}")).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    assert f"{name}{inspect.Signature(bare)}" == released


@pytest.mark.parametrize("expression", MEMBERS)
def test_object_has_just_its_released_members(expression, variables):
    members = {name for name in dir(eval(expression, variables)) if not name.startswith("_")}
    assert members - set(INTERNAL.get(expression, "").split()) == set(MEMBERS[expression].split())
