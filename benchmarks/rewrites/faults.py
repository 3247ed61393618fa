"""The fault kinds of each architecture. The ports implement them, and `culprit_markers` reads their markers."""

from typing import NamedTuple


class FaultKind(NamedTuple):
    """`name` and `shared_markers` select the source lines that are correct culprits.

    `consumers` are glob patterns for the port's modules that read the value of a dropped operation. `parameters` are
    glob patterns for the wrongly converted parameters, under either implementation's name. `modes` restricts the
    execution modes, and `is_per_layer` allows a fault in a single layer.
    """

    name: str
    is_per_layer: bool = True
    shared_markers: tuple[str, ...] = ()
    consumers: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    modes: tuple[str, ...] = ()


def _define_layer_faults(*names):
    return tuple(FaultKind(name) for name in names)


def _define_model_faults(*names):
    return tuple(FaultKind(name, is_per_layer=False) for name in names)


_COMMON_FAULTS = (
    *_define_layer_faults("wrong_epsilon", "wrong_activation", "missing_shard_sum", "averaged_shards"),
    FaultKind("wrong_loss_function", is_per_layer=False, modes=("training", "accumulation")),
    FaultKind("mean_of_means", is_per_layer=False, modes=("accumulation",)),
    FaultKind("loss_divided_twice", is_per_layer=False, modes=("accumulation",)),
)
_TRANSFORMER_FAULTS = (
    *_COMMON_FAULTS,
    *_define_layer_faults("wrong_query_scale", "wrong_softmax_axis", "wrong_head_merge", "swapped_key_and_value"),
    *_define_layer_faults("residual_after_norm", "doubled_residual"),
    FaultKind("wrong_attention_scale", shared_markers=("scale",)),
    FaultKind("missing_residual", consumers=("*.ffn_norm",)),
    FaultKind("missing_norm", consumers=("*.ffn.*w1", "*.ffn.*w3", "*.ffn.*w13", "*.ffn.gate")),
    FaultKind("wrong_norm_weight_offset", parameters=("*norm.gain", "*norm.weight")),
    FaultKind("transposed_output_weight", parameters=("*.wo.kernels.*", "*.o_proj.weight")),
    FaultKind("wrong_lora_scale", parameters=("*.wv.kernels.*", "*.wqkv.kernels.*", "*.v_proj.weight", "*.lora_?.*")),
)
DECODER_FAULTS = (
    *_TRANSFORMER_FAULTS,
    *_define_layer_faults("wrong_theta", "wrong_rope_sign", "tiled_key_value_heads", "swapped_gate_and_up"),
    *_define_model_faults("scaled_embedding"),
    FaultKind("inverse_rope_permutation", parameters=("*.w[qk].kernels.*", "*.wqkv.kernels.*", "*.[qk]_proj.weight")),
    FaultKind("mask_off_by_one", shared_markers=("mask",)),
    FaultKind("missing_causal_mask", shared_markers=("mask",)),
    FaultKind("missing_segment_mask", shared_markers=("mask",), modes=("padded", "packed")),
    FaultKind("position_offset", is_per_layer=False, modes=("cached",)),
    FaultKind("wrong_cache_order", modes=("cached",)),
)
ROUTING_FAULTS = (
    *_define_layer_faults("top_k_not_renormalized", "wrong_top_k", "sigmoid_router", "reversed_routing_weights"),
    *_define_layer_faults("overwritten_expert_output", "missing_shared_expert"),
    FaultKind("wrong_expert_order", parameters=("*.gate.kernels.*", "*.router.weight")),
)
VISION_TRANSFORMER_FAULTS = (
    *_TRANSFORMER_FAULTS,
    *_define_layer_faults("bias_on_each_shard", "unbiased_variance", "rms_norm_for_layer_norm"),
    *_define_model_faults("column_major_patches", "reversed_channels", "shifted_position_table", "mean_pooling"),
    FaultKind("missing_bias", consumers=("*.ffn.w1",), parameters=("*.fc1.bias",)),
    FaultKind(
        "wrong_patch_weight_layout", is_per_layer=False, parameters=("stem.*.kernels.*", "patch_embedding.weight")
    ),
)
_KERNEL_PARAMETERS = ("*in_conv.kernels.*", "*out_conv.kernels.*", "stem.*.kernels.*", "*.conv?.weight", "conv_in.*")
UNET_FAULTS = (
    *_COMMON_FAULTS,
    *_define_layer_faults("wrong_padding_mode", "asymmetric_padding", "doubled_bias", "wrong_group_count"),
    *_define_layer_faults("swapped_scale_and_shift", "missing_scale_offset", "missing_group_norm", "scaled_residual"),
    *_define_model_faults("wrong_frequency_shift", "timestep_offset", "swapped_sine_and_cosine", "batch_statistics"),
    *_define_model_faults("max_pooling", "wrong_interpolation_mode", "swapped_skip_connection"),
    FaultKind("flipped_kernel", parameters=_KERNEL_PARAMETERS),
    FaultKind("transposed_kernel", parameters=_KERNEL_PARAMETERS),
    FaultKind("batch_norm_folded_by_variance", is_per_layer=False, parameters=("stem.convolution.*",)),
)


class PlantedFault(NamedTuple):
    """`layer` is None if the fault is active wherever its code runs."""

    kind: FaultKind
    layer: int | None

    def __str__(self):
        return self.kind.name if self.layer is None else f"{self.kind.name} in layer {self.layer}"
