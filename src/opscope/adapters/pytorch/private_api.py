"""Every private PyTorch module path that opscope uses, under a descriptive name. Check these at each PyTorch release.

A function or class that `import torch` loads is bound directly, so that a call adds no frame. Any other name is a
`LazyName`. Private attributes of instances, such as `op._schema` and `module._modules`, are read where they are used.
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import _python_dispatch, _pytree

from opscope.recording.reversible_monkey_patches import PatchStack


class LazyName(NamedTuple):
    """A module attribute that is looked up at each use, because it gets patched, or because its module is slow to
    import or missing from some builds.
    """

    module_name: str
    attribute_name: str

    def resolve(self) -> Any:
        """Import the module if necessary, and return the current value of the attribute."""
        return getattr(importlib.import_module(self.module_name), self.attribute_name)

    def patch_module_attribute(self, patches: PatchStack, replacement: Any) -> None:
        """Set the attribute to `replacement` until `patches` is closed."""
        patches.patch_attribute_until_closed(
            importlib.import_module(self.module_name), self.attribute_name, replacement
        )

    def wrap_function(self, patches: PatchStack, wrapper: Callable[..., Any]) -> None:
        """Route calls of the attribute to `wrapper(original, *args, **kwargs)` until `patches` is closed."""
        patches.wrap_function(importlib.import_module(self.module_name), self.attribute_name, wrapper)


# Dispatch modes
TorchDispatchMode = _python_dispatch.TorchDispatchMode
disable_current_modes = _python_dispatch._disable_current_modes
push_dispatch_mode = torch._C._push_on_torch_dispatch_stack
pop_dispatch_mode = torch._C._pop_torch_dispatch_stack
count_dispatch_modes = torch._C._len_torch_dispatch_stack
get_dispatch_mode_at = torch._C._get_dispatch_stack_at
get_dispatch_mode_by_key = torch._C._get_dispatch_mode
FAKE_MODE_KEY = torch._C._TorchDispatchModeKey.FAKE

# Dispatch keys
DispatchKey = torch._C.DispatchKey
DispatchKeySet = torch._C.DispatchKeySet
get_tensor_dispatch_keys = torch._C._dispatch_keys
get_included_dispatch_keys = torch._C._dispatch_tls_local_include_set
get_excluded_dispatch_keys = torch._C._dispatch_tls_local_exclude_set

# Context managers that change the dispatcher's state in this thread
force_dispatch_keys = torch._C._ForceDispatchKeyGuard
dispatch_below_autograd = torch._C._AutoDispatchBelowAutograd
disable_torch_dispatch = torch._C._DisableTorchDispatch
disable_torch_function = torch._C.DisableTorchFunction
disable_function_transforms = torch._C._DisableFuncTorch
disable_autocast = torch._C._DisableAutocast
set_inference_mode = torch._C._InferenceMode

# Operator registry
OpOverload = torch._ops.OpOverload
list_operator_names = torch._C._dispatch_get_all_op_names
describe_operator_registrations = torch._C._dispatch_dump
has_dispatcher_kernel = torch._C._dispatch_has_kernel
allows_numbers_as_tensors = torch._C._should_allow_numbers_as_tensors
EFFECT_TYPE = LazyName("torch._library.effects", "EffectType")

# Tensors. The methods of `TensorBase` bypass the hooks that opscope installs on `Tensor`.
get_data_pointer = torch._C.TensorBase.data_ptr
view_as_numpy = torch._C.TensorBase.numpy
create_negated_view = torch._neg_view
compute_tensor_norms = torch._foreach_norm
is_transform_wrapper = torch._C._functorch.is_functorch_wrapped_tensor

# Nested containers
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only

# Autograd
get_current_autograd_node = torch._C._current_autograd_node
get_current_graph_task_id = torch._C._current_graph_task_id  # -1 outside a backward pass.
get_next_sequence_number = torch._C._autograd._get_sequence_nr
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
AUTOGRAD_ENGINE_CODE = torch.autograd.graph._engine_run_backward.__code__
RUN_BACKWARD = LazyName("torch.autograd", "_engine_run_backward")
FORWARD_AD_LEVEL = LazyName("torch.autograd.forward_ad", "_current_level")

# Profiler and `torch.jit.trace`
is_profiler_enabled = torch._C._autograd._profiler_enabled
is_jit_tracing = torch._C._is_tracing
get_jit_tracing_state = torch._C._get_tracing_state
set_jit_tracing_state = torch._C._set_tracing_state  # type: ignore[attr-defined]

# Dynamo's frame evaluation hook, which does not import `torch._dynamo`
FrameAction = torch._C._dynamo.eval_frame._FrameAction
FrameExecutionStrategy = torch._C._dynamo.eval_frame._FrameExecStrategy
set_execution_strategy = torch._C._dynamo.eval_frame.set_code_exec_strategy
get_frame_evaluation_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback

# Dynamo and Inductor
DYNAMO_MODULE_NAME = "torch._dynamo"
DYNAMO_EVAL_FRAME_MODULE_NAME = "torch._dynamo.eval_frame"
DYNAMO_OUTPUT_GRAPH = LazyName("torch._dynamo.output_graph", "OutputGraph")
DYNAMO_CLEANUP_HOOK = LazyName("torch._dynamo.utils", "CleanupHook")
DYNAMO_CLEANUP_MANAGER = LazyName("torch._dynamo.utils", "CleanupManager")
TRACING_CONTEXT = LazyName("torch._guards", "TracingContext")
INDUCTOR_CONFIG = LazyName("torch._inductor", "config")
COMPILE_WITH_INDUCTOR = LazyName("torch._inductor.compile_fx", "compile_fx")

# Training
LossModule = torch.nn.modules.loss._Loss
CLIP_GRADIENTS_WITH_NORM = LazyName("torch.nn.utils.clip_grad", "_clip_grads_with_norm_")
DATALOADER_WORKER_LOOP = LazyName("torch.utils.data._utils.worker", "_worker_loop")
DATASET_FETCHER_TYPES = (
    torch.utils.data._utils.fetch._MapDatasetFetcher,
    torch.utils.data._utils.fetch._IterableDatasetFetcher,
)

# `torch.distributed`
PROCESS_GROUP_STATE = LazyName("torch.distributed.distributed_c10d", "_world")
UPDATE_DEFAULT_PROCESS_GROUP = LazyName("torch.distributed.distributed_c10d", "_update_default_pg")
COMPUTE_SHARD_SHAPE_AND_OFFSET = LazyName("torch.distributed.tensor._utils", "compute_local_shape_and_global_offset")

# Native library and devices. The CUDA functions are None in a build without CUDA.
NATIVE_LIBRARY_PATH = torch._C.__file__
get_cuda_device_index: Any = getattr(torch._C, "_cuda_getDevice", None)
get_raw_cuda_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
GET_MPS_GENERATOR = LazyName("torch.mps", "_get_default_mps_generator")
