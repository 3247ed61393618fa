"""Properties of ATen operators that their schemas do not declare. Names have no trailing underscore."""

import re

from opscope.text.plurals_and_suggestions import parse_word_set

# Only the shape, type or device of `self` matters.
SELF_METADATA_ONLY_OPS = parse_word_set(
    """empty_like new_empty new_empty_strided full_like new_full zeros_like new_zeros ones_like new_ones rand_like
    randn_like randint_like fill zero copy _foreach_zero _foreach_copy"""
)
IN_PLACE_SELF_METADATA_ONLY_OPS = parse_word_set(
    "uniform normal bernoulli random exponential geometric cauchy log_normal"
)

LOOKUP_OPS = parse_word_set("index index_select gather take")

# The operators that index a storage after a `set_` to its bytes, as `torch.asarray` does to find its depth.
STORAGE_PROBE_OPS = ("aten._local_scalar_dense", "aten.select")

# These update `running_mean` and `running_var`, when the named argument is true, without declaring it.
RUNNING_STATISTICS_FLAGS = {
    **dict.fromkeys(
        ("native_batch_norm", "batch_norm", "_batch_norm_impl_index", "cudnn_batch_norm", "miopen_batch_norm"),
        "training",
    ),
    "instance_norm": "use_input_stats",
    **dict.fromkeys(("batch_norm_update_stats", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts")),
}

# Under any dispatch mode, their backward uses another formula or skips a check. It is recorded as one operator.
MODE_SENSITIVE_BACKWARD_OPS = parse_word_set(
    """prod.default prod.dim_int cumprod.default masked_fill.Tensor max.default min.default median.default
    nanmedian.default linalg_eig.default _linalg_eigh.default _linalg_svd.default"""
)
# Under any dispatch mode these composites would compute vectors too, by another algorithm.
MODE_SENSITIVE_FORWARD_OPS = parse_word_set("linalg_svdvals linalg_eigvalsh linalg_eigvals")
# Autocast has no rule for these, and so applies to the operators inside them.
AUTOCAST_PROPAGATING_OPS = parse_word_set("_trilinear linalg_polar _transformer_encoder_layer_fwd")

# These access files, the terminal or the process, or access memory without bounds checks.
UNSAFE_OPERATOR_PATTERN = re.compile(
    "file|_print|assert|record_stream|_test_|_foobar|_cufft|^_backward|_reshape_alias|_unsafe$"
)
# These depend on strides or raw bits, or return a workspace whose layout depends on the dtype.
NON_UPCASTABLE_OPERATOR_PATTERN = re.compile(
    "empty|resize|^set_|as_strided|view|_rnn|lstm|gru|_pack|nextafter|"
    "svd$|eig|linalg_qr|geqrf"  # The result is not unique: signs and ordering may vary.
)
# Outputs that are left partly or entirely uninitialized.
UNINITIALIZED_OUTPUTS = {
    "mkldnn_rnn_layer": (3,),
    "_ctc_loss": (1,),
    "cudnn_batch_norm": (3,),
    "_cudnn_rnn": (3,),
    "_scaled_dot_product_flash_attention": (2, 3, 4),
    "_scaled_dot_product_efficient_attention": (2, 3),
    "_scaled_dot_product_cudnn_attention": (2, 3),
}
# Outputs that are not unique, for example in sign or ordering, or whose shape depends on the kernel.
NON_UNIQUE_OUTPUTS = {
    "_linalg_svd": (0, 2),
    "_linalg_eigh": (1,),
    **dict.fromkeys(("linalg_eig", "linalg_qr", "geqrf"), (0, 1)),
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), (1, 2, 3)),
    "log_sigmoid_forward": (1,),
}
BACKWARD_WORKSPACE_OPS = parse_word_set("aten.mkldnn_rnn_layer")

IGNORED_NAMESPACES = parse_word_set("profiler prim opscope")
# These return their input, after a functional collective has filled it or to pass it to autograd.
COLLECTIVE_WAIT_OPS = parse_word_set("_c10d_functional.wait_tensor _c10d_functional._wrap_tensor_autograd")
# The c10d schemas declare no writes. A collective writes the arguments named output, or else the tensors of an in-place
# variant. These operators write all their tensors and read none.
RECEIVE_ONLY_COLLECTIVES = parse_word_set(
    "c10d.recv_ c10d.recv_any_source_ _c10d_functional.irecv c10d.barrier c10d.monitored_barrier_"
)
