"""The table of operator facts, keyed by canonical name."""

from collections.abc import Mapping

from opscope.operators.operator_spec import AtenCall, CpuForm, OperatorSpec

CPU_ATTENTION_TYPE = "aten._scaled_dot_product_flash_attention_for_cpu"

_UNARY_CALL = AtenCall("default", ("self",))
_BATCH_NORM_FORM = CpuForm(
    "aten.native_batch_norm", "input weight bias running_mean running_var training momentum eps", (3,)
)
_BATCH_NORM_BACKWARD_FORM = CpuForm(
    "aten.native_batch_norm_backward",
    "grad_out input weight running_mean running_var save_mean save_invstd train eps output_mask",
)
_ATTENTION_FORM = CpuForm(CPU_ATTENTION_TYPE, "query key value dropout_p is_causal attn_mask scale")
# The log-sum-exp is omitted, since its padding and shape differ between kernels.
_ATTENTION_BACKWARD_FORM = CpuForm(
    f"{CPU_ATTENTION_TYPE}_backward", "grad_out query key value out dropout_p is_causal attn_mask scale"
)

# A key lists the canonical names that share a row. Each name is in one row only.
_ROWS = {
    # Contractions and normalizations
    "addmm": OperatorSpec(aten_kind="mix", export_decomposition=("matmul", "add")),
    "batch_norm": OperatorSpec(
        graph_types="BatchNormalization BatchNormInference BatchNorm", aten_kind="mix", graph_kind="mix"
    ),
    "convolution": OperatorSpec(
        graph_types="Conv FusedConv GroupConvolution NhwcFusedConv QLinearConv ConvInteger Conv2D Conv3D",
        aten_kind="mix",
        graph_kind="mix",
        backward_family="contraction",
    ),
    "cudnn_batch_norm": OperatorSpec(aten_kind="mix", cpu_form=_BATCH_NORM_FORM),
    "einsum": OperatorSpec(aten_kind="mix", graph_kind="mix"),
    "group_norm": OperatorSpec(graph_types="GroupNorm", aten_kind="mix"),
    "layer_norm": OperatorSpec(graph_types="LayerNormalization LayerNorm", aten_kind="mix", graph_kind="mix"),
    "linear": OperatorSpec(
        graph_types="Gemm FusedGemm QGemm Dense MatMulBiasAddFusion FullyConnected",
        aten_kind="mix",
        graph_kind="mix",
        backward_family="contraction",
        export_decomposition=("matmul", "add"),
    ),
    "matmul": OperatorSpec(
        graph_types="""MatMul FusedMatMul MatMulInteger QLinearMatMul MatMulIntegerToFloat DynamicQuantizeMatMul
            MatMulNBits BatchMatMul""",
        aten_kind="mix",
        graph_kind="mix",
        backward_family="contraction",
        aten_call=AtenCall("default", ("self", "other"), "MatMul"),
    ),
    "native_layer_norm": OperatorSpec(
        aten_kind="mix", export_decomposition=("mean", "sub", "pow", "mean", "add", "sqrt", "div", "mul", "add")
    ),
    """_addmm_activation _convolution _fused_rms_norm _native_batch_norm_legit addbmm addmv baddbmm
            bmm conv1d conv2d conv3d dot mkldnn_rnn_layer mm mv native_batch_norm native_group_norm
            rms_norm""": OperatorSpec(aten_kind="mix"),
    "convtranspose gru lstm rnn": OperatorSpec(graph_kind="mix"),
    # Arithmetic and activations
    "add": OperatorSpec(
        graph_types="BiasAdd AddN AddScalar AssignAdd InplaceAdd",
        backward_family="sum",
        aten_call=AtenCall("Tensor", ("self", "other"), "Add TensorAdd"),
    ),
    "avg_pool2d": OperatorSpec(graph_types="AveragePool AvgPool"),
    "div": OperatorSpec(graph_types="Divide RealDiv Divs", aten_call=AtenCall("Tensor", ("self", "other"), "RealDiv")),
    "gelu": OperatorSpec(export_decomposition=("div", "erf", "add", "mul", "mul")),
    "leaky_relu": OperatorSpec(graph_types="LeakyReLU"),
    "_log_softmax": OperatorSpec(graph_types="LogSoftmax"),
    "log_softmax": OperatorSpec(equivalent_name="_log_softmax"),
    "logsumexp": OperatorSpec(graph_types="ReduceLogSumExp"),
    "max_pool2d": OperatorSpec(graph_types="MaxPool", backward_family="max_pool2d_with_indices_backward"),
    "max_pool2d_with_indices": OperatorSpec(family="max_pool2d"),
    "mean": OperatorSpec(graph_types="ReduceMean GlobalAveragePool"),
    "mul": OperatorSpec(graph_types="Multiply Muls InplaceMul", aten_call=AtenCall("Tensor", ("self", "other"), "Mul")),
    "pow": OperatorSpec(
        graph_types="Power PowTensorScalar", aten_call=AtenCall("Tensor_Tensor", ("self", "exponent"), "Pow")
    ),
    "relu": OperatorSpec(backward_family="threshold_backward", aten_call=_UNARY_CALL),
    "round": OperatorSpec(
        graph_types="Hardmax QuantizeLinear DynamicQuantizeLinear FakeQuantize", aten_call=_UNARY_CALL
    ),
    "rsqrt": OperatorSpec(export_decomposition=("sqrt", "reciprocal"), aten_call=_UNARY_CALL),
    "_safe_softmax softmax": OperatorSpec(equivalent_name="_softmax"),
    "silu": OperatorSpec(export_decomposition=("sigmoid", "mul")),
    "_softmax": OperatorSpec(graph_types="Softmax"),
    "sub": OperatorSpec(
        graph_types="Subtract SubScalar AssignSub", aten_call=AtenCall("Tensor", ("self", "other"), "Sub")
    ),
    "sum": OperatorSpec(graph_types="ReduceSum BiasAddGrad"),
    "true_divide": OperatorSpec(equivalent_name="div"),
    """acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp expm1 floor log log1p mish
            reciprocal relu6 sigmoid sign sin sinh softplus sqrt square tan tanh""": OperatorSpec(
        aten_call=_UNARY_CALL
    ),
    # Copies, selections and layout changes
    "abs neg": OperatorSpec(aten_kind="move", graph_kind="move", aten_call=_UNARY_CALL),
    "cat": OperatorSpec(graph_types="Concat", aten_kind="move", graph_kind="move"),
    "clamp": OperatorSpec(graph_types="Clip ClampScalar ClampTensor", aten_kind="move", graph_kind="move"),
    "embedding": OperatorSpec(aten_kind="move", family="gather"),
    "expand": OperatorSpec(graph_types="BroadcastTo", graph_kind="move"),
    "gather": OperatorSpec(graph_types="GatherD", aten_kind="move", graph_kind="move"),
    "identity": OperatorSpec(graph_types="Assign TensorMove Contiguous", graph_kind="move"),
    "masked_fill": OperatorSpec(graph_types="MaskedFill", aten_kind="move", graph_kind="move"),
    "maximum": OperatorSpec(aten_kind="move", aten_call=AtenCall("default", ("self", "other"), "Max Maximum")),
    "minimum": OperatorSpec(aten_kind="move", aten_call=AtenCall("default", ("self", "other"), "Min Minimum")),
    "scatternd": OperatorSpec(graph_types="TensorScatterUpdate setitem", graph_kind="move"),
    "slice": OperatorSpec(graph_types="StridedSlice getitem", graph_kind="move"),
    "unsqueeze": OperatorSpec(graph_types="ExpandDims", graph_kind="move", is_layout_only=True),
    "where": OperatorSpec(graph_types="Select", aten_kind="move", graph_kind="move"),
    """broadcast cast castlike convert gatherelements gathernd if loop reducemax reducemin scan
            scatterelements sequenceat sequenceconstruct sequenceinsert split tile trilu""": OperatorSpec(
        graph_kind="move"
    ),
    "flatten reorderinput reorderoutput reshape squeeze transpose": OperatorSpec(
        graph_kind="move", is_layout_only=True
    ),
    """_index_put_impl _to_copy amax amin aminmax clamp_max clamp_min clone constant_pad_nd copy
            diag_embed fill_diagonal flip index index_copy index_fill index_put index_select
            lift_fresh_copy masked_scatter masked_select nan_to_num repeat repeat_interleave roll scatter
            select_scatter slice_scatter sort take tril triu""": OperatorSpec(aten_kind="move"),
    "max min pad stack topk": OperatorSpec(aten_kind="move", graph_kind="move"),
    "_unsafe_view unsafe_chunk unsafe_split unsafe_split_with_sizes": OperatorSpec(aten_kind="view"),
    # Predicates, index selection and host reads
    "argmax argmin multinomial": OperatorSpec(aten_kind="choose", graph_kind="choose"),
    "argsort bernoulli": OperatorSpec(aten_kind="choose"),
    "eq": OperatorSpec(aten_kind="test", aten_call=AtenCall("Tensor", ("self", "other"), "Equal")),
    "equal": OperatorSpec(aten_kind="read", graph_kind="test"),
    "gt": OperatorSpec(aten_kind="test", aten_call=AtenCall("Tensor", ("self", "other"), "Greater")),
    "isfinite isinf isnan": OperatorSpec(aten_kind="test", graph_kind="test"),
    "lt": OperatorSpec(aten_kind="test", aten_call=AtenCall("Tensor", ("self", "other"), "Less")),
    "ge isclose isneginf isposinf le ne": OperatorSpec(aten_kind="test"),
    "greater greaterorequal less lessorequal notequal": OperatorSpec(graph_kind="test"),
    "_local_scalar_dense allclose is_nonzero item": OperatorSpec(aten_kind="read"),
    # Tensor creation
    "lift_fresh": OperatorSpec(aten_kind="load"),
    """arange eye fill full full_like linspace new_full new_ones new_zeros ones ones_like
            scalar_tensor zero zeros zeros_like""": OperatorSpec(aten_kind="fill"),
    "constant constantofshape eyelike range shape size": OperatorSpec(graph_kind="fill"),
    "empty empty_like empty_permuted empty_strided new_empty new_empty_strided": OperatorSpec(aten_kind="allocate"),
    # Backward operators
    "avgpoolgrad": OperatorSpec(family="avg_pool2d_backward"),
    "batchnormgrad": OperatorSpec(family="batch_norm_backward"),
    "cudnn_batch_norm_backward": OperatorSpec(cpu_form=_BATCH_NORM_BACKWARD_FORM),
    "gelu_backward": OperatorSpec(graph_types="GeLUGrad GeluGrad"),
    "layernormgrad": OperatorSpec(family="layer_norm_backward"),
    "maxpoolgrad": OperatorSpec(family="max_pool2d_with_indices_backward"),
    "sigmoidgrad": OperatorSpec(family="sigmoid_backward"),
    "tanhgrad": OperatorSpec(family="tanh_backward"),
    "threshold_backward": OperatorSpec(graph_types="ReluGrad"),
    # Device-specific attention kernels
    """_scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention
            _scaled_dot_product_flash_attention""": OperatorSpec(
        cpu_form=_ATTENTION_FORM._replace(kernel_specific_outputs=range(1, 9))
    ),
    """_scaled_dot_product_cudnn_attention_backward _scaled_dot_product_efficient_attention_backward
            _scaled_dot_product_flash_attention_backward""": OperatorSpec(
        cpu_form=_ATTENTION_BACKWARD_FORM._replace(kernel_specific_outputs=(3,))
    ),
    "_scaled_dot_product_flash_attention_for_cpu": OperatorSpec(cpu_form=_ATTENTION_FORM),
    "_scaled_dot_product_flash_attention_for_cpu_backward": OperatorSpec(cpu_form=_ATTENTION_BACKWARD_FORM),
}


def index_specs_by_name(rows: Mapping[str, OperatorSpec]) -> dict[str, OperatorSpec]:
    """Return the spec of each name in the keys of `rows`. Raise ValueError if a name is in two rows."""
    specs: dict[str, OperatorSpec] = {}
    for names, spec in rows.items():
        for name in names.split():
            if name in specs:
                raise ValueError(f"the operator {name!r} is in two rows of the operator table")
            specs[name] = spec
    return specs


OPERATOR_SPECS = index_specs_by_name(_ROWS)
_DEFAULT_SPEC = OperatorSpec()


def get_operator_spec(canonical_name: str) -> OperatorSpec:
    """Return the facts about `canonical_name`, or the defaults if the table has no row for it."""
    return OPERATOR_SPECS.get(canonical_name, _DEFAULT_SPEC)
