"""Tests of the operator table and its lookups."""

import pytest

from opscope.operators.canonical_names import find_aten_call_for_graph_type, get_canonical_name, get_graph_node_kind
from opscope.operators.device_kernel_to_cpu_form import convert_operator_to_cpu_form
from opscope.operators.operator_spec import OperatorSpec
from opscope.operators.operator_table import CPU_ATTENTION_TYPE, OPERATOR_SPECS, get_operator_spec, index_specs_by_name


def test_a_name_in_two_rows_is_rejected():
    with pytest.raises(ValueError, match="'mul' is in two rows"):
        index_specs_by_name({"add mul": OperatorSpec(), "mul": OperatorSpec()})


def test_each_graph_type_resolves_to_its_own_row():
    for name, spec in OPERATOR_SPECS.items():
        for graph_type in spec.graph_types.split():
            assert get_canonical_name(f"onnx.{graph_type}") == name
        for graph_type in spec.aten_call.graph_types.split() if spec.aten_call else ():
            assert find_aten_call_for_graph_type(graph_type) == (name, spec.aten_call)


@pytest.mark.parametrize(
    ("type_name", "canonical_name", "kind"),
    [
        ("com.microsoft.FusedConv", "convolution", "mix"),
        ("mindspore.ExpandDimsView", "unsqueeze", "move"),
        ("onnx.Equal", "equal", "test"),
        ("onnx.NotInTheTable", "notinthetable", "compute"),
    ],
)
def test_graph_types_map_to_canonical_names_and_kinds(type_name, canonical_name, kind):
    assert (get_canonical_name(type_name), get_graph_node_kind(type_name)) == (canonical_name, kind)


def test_an_unknown_operator_has_the_default_spec():
    assert get_operator_spec("not_in_the_table") == OperatorSpec()


def test_only_graph_types_with_the_same_semantics_have_an_aten_call():
    assert find_aten_call_for_graph_type("Log1p")[0] == "log1p"
    assert find_aten_call_for_graph_type("RealDiv")[0] == "div"
    assert find_aten_call_for_graph_type("Div") is None  # It truncates integers.
    assert find_aten_call_for_graph_type("BiasAdd") is None  # It broadcasts along the channel axis.


def test_only_aten_kernels_have_a_cpu_form():
    name, arguments = "_scaled_dot_product_efficient_attention", {"attn_bias": None, "compute_log_sumexp": True}
    canonical = convert_operator_to_cpu_form(f"aten.{name}", arguments)
    assert canonical.type == CPU_ATTENTION_TYPE
    assert canonical.arguments == {"dropout_p": 0.0, "is_causal": False, "attn_mask": None}
    assert convert_operator_to_cpu_form(f"custom.{name}", arguments).arguments is arguments
