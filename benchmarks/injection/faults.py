"""Each function injects one kind of fault at a random location, and returns a predicate for the expected culprit."""

import contextlib

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from opscope.adapters.pytorch.tracing import dispatch_mode_stack

FAULTS = {}
_MATMUL_OPERATORS = ("mm", "addmm", "convolution")
_OTHER_OPERATORS = (
    "silu",
    "gelu",
    "tanh",
    "sigmoid_",
    "native_layer_norm",
    "native_batch_norm",
    "rsqrt",
    "relu",
    "embedding",
)
_BACKWARD_OPERATORS = (
    *_MATMUL_OPERATORS,
    "convolution_backward",
    "gelu_backward",
    "silu_backward",
    "native_layer_norm_backward",
)


def register_fault(function):
    FAULTS[function.__name__] = function
    return function


def _is_layer(module):
    return type(module).__name__ in ("Linear", "Conv1D", "Conv2d")


def _is_activation(module):
    return isinstance(module, nn.ReLU | nn.GELU) or type(module).__name__.endswith("Activation")


def _match_forward_operator(path, *types):
    """Return a predicate for forward operators in the module `path`, restricted to `types` if any are given."""
    return lambda op: op.module == path and op.phase == "forward" and (not types or op.canonical_name in types)


class _FaultyKernelMode(TorchDispatchMode):
    """A dispatch mode below the recorder's, so that the recorder observes the expected operator with a corrupted
    result.
    """

    def __init__(self, recording, operator_names, phase, skip_count, corrupt):
        super().__init__()
        self.recorder, self.operator_names, self.phase, self.skip_count, self.corrupt = (
            recording._recorder,
            operator_names,
            phase,
            skip_count,
            corrupt,
        )
        self.operator_id = None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        in_backward = torch._C._current_graph_task_id() != -1
        if op.overloadpacket.__name__ in self.operator_names and in_backward == (self.phase == "backward"):
            self.skip_count -= 1
            if self.skip_count == -1:
                self.corrupt(next(t for t in (result if isinstance(result, tuple) else [result]) if t is not None))
                self.operator_id = self.recorder.next_operator_id - 1
        return result


def _inject_kernel_fault(job, operator_names, phase, corrupt, candidate_count=10):
    modes, skip_count = [], job.random.randrange(candidate_count)

    @contextlib.contextmanager
    def install_mode(recording):
        modes.append(_FaultyKernelMode(recording, operator_names, phase, skip_count, corrupt))
        dispatch_mode_stack.insert_dispatch_mode_at_bottom(modes[0])
        yield
        dispatch_mode_stack.remove_dispatch_mode_from_stack(modes[0])
        if modes[0].operator_id is None:
            raise IndexError("the model runs too few such operators")

    job.recording_contexts.append(install_mode)
    return lambda op: (
        op.id == modes[0].operator_id
        and op.canonical_name in [operator_name.rstrip("_") for operator_name in operator_names]
    )


def _generate_noise(values):
    return torch.randn(values.shape, generator=torch.Generator().manual_seed(1)).to(values)


def _add_noise(values):
    values.mul_(1 + 0.05 * _generate_noise(values))


@register_fault
def kernel_5_percent_too_large(job):
    return _inject_kernel_fault(job, _MATMUL_OPERATORS, "forward", lambda values: values.mul_(1.05), candidate_count=14)


@register_fault
def kernel_5_percent_noise(job):
    return _inject_kernel_fault(job, _MATMUL_OPERATORS, "forward", _add_noise, candidate_count=14)


@register_fault
def other_kernel_5_percent_too_small(job):
    return _inject_kernel_fault(job, _OTHER_OPERATORS, "forward", lambda values: values.mul_(0.95))


@register_fault
def kernel_skips_last_column(job):
    return _inject_kernel_fault(job, _MATMUL_OPERATORS, "forward", lambda values: values[..., -1].zero_())


@register_fault
def backward_kernel_10_percent(job):
    return _inject_kernel_fault(
        job, _BACKWARD_OPERATORS, "backward", lambda values: values.mul_(1.1), candidate_count=14
    )


@register_fault
def optimizer_kernel(job):
    return _inject_kernel_fault(job, ("lerp_",), "optimizer", lambda values: values.mul_(1.5))


@register_fault
def weight_noise(job):
    path, module = job.choose_module(_is_layer)
    with torch.no_grad():
        _add_noise(module.weight)
    names = [name for name, weight in job.model.named_parameters() if weight is module.weight]
    return lambda op: op.type == "parameter" and op.name in (*names, f"{path}.weight")


@register_fault
def weight_transposed(job):
    path, module = job.choose_module(
        lambda candidate: _is_layer(candidate) and candidate.weight.shape[0] == candidate.weight.shape[1]
    )
    module.weight.data = module.weight.data.transpose(0, 1).contiguous()
    return lambda op: op.type == "parameter" and op.name == f"{path}.weight"


@register_fault
def other_input(job):
    name = next(iter(job.batches[0]))
    job.batches[-1][name] = job.batches[-1][name].roll(1, -1)
    return lambda op: op.type == "input"


@register_fault
def norm_epsilon(job):
    path, module = job.choose_module(lambda candidate: "Norm" in type(candidate).__name__)
    setattr(module, "eps" if hasattr(module, "eps") else "variance_epsilon", 0.03)
    return _match_forward_operator(path, "add", "native_layer_norm", "native_batch_norm")


@register_fault
def other_activation(job):
    path, _ = job.choose_module(_is_activation)
    job.replace_module(path, nn.ELU())
    return _match_forward_operator(path)


@register_fault
def dropped_activation(job):
    path, _ = job.choose_module(_is_activation)
    job.replace_module(path, nn.Identity())
    return _match_forward_operator(path)


@register_fault
def extra_scale(job):
    path, module = job.choose_module(_is_layer)
    module.register_forward_hook(lambda _, __, output: output * 1.04)
    return _match_forward_operator(path, "mul")


@register_fault
def extra_clamp(job):
    path, module = job.choose_module(_is_layer)
    module.register_forward_hook(lambda _, __, output: output.clamp(max=0.05))
    return _match_forward_operator(path, "clamp")


@register_fault
def off_by_one(job):
    path, module = job.choose_module(lambda candidate: _is_layer(candidate) or _is_activation(candidate))
    module.register_forward_pre_hook(lambda _, inputs: inputs[0].roll(1, -1))
    return _match_forward_operator(path, "roll")


@register_fault
def wrong_reshape(job):
    path, module = job.choose_module(_is_activation)
    module.register_forward_hook(lambda _, __, output: output.transpose(0, 1).reshape(output.shape))
    return _match_forward_operator(path, "transpose")


@register_fault
def padding_mode(job):
    path, module = job.choose_module(lambda candidate: isinstance(candidate, nn.Conv2d) and candidate.padding[0])
    module.padding_mode = "replicate"
    return _match_forward_operator(path)


@register_fault
def dropout_rate(job):
    path, module = job.choose_module(lambda candidate: isinstance(candidate, nn.Dropout) and candidate.p)
    module.p = 0.2
    return _match_forward_operator(path, "bernoulli")


@register_fault
def other_seed(job):
    path, module = job.choose_module(lambda candidate: isinstance(candidate, nn.Dropout) and candidate.p)
    module.register_forward_pre_hook(lambda *_: torch.manual_seed(1234) and None)
    return _match_forward_operator(path, "bernoulli")


@register_fault
def eval_mode(job):
    path, module = job.choose_module(lambda candidate: isinstance(candidate, nn.BatchNorm2d))
    module.eval()
    return _match_forward_operator(path)


@register_fault
def stray_detach(job):
    path, module = job.choose_module(_is_activation)
    module.register_forward_hook(lambda _, __, output: output.detach())
    return _match_forward_operator(path, "detach")


@register_fault
def gradient_hook(job):
    _, module = job.choose_module(_is_layer)
    module.register_forward_hook(lambda _, __, output: output.register_hook(lambda gradient: gradient * 0.9) and None)
    return lambda op: op.phase == "backward" and op.canonical_name == "mul" and "gradient * 0.9" in op.source


@register_fault
def learning_rate(job):
    job.optimizer_options |= {"lr": 2e-3}
    return lambda op: op.phase == "optimizer" and op.canonical_name in ("mul", "addcdiv")


@register_fault
def adam_beta(job):
    job.optimizer_options |= {"betas": (0.8, 0.999)}
    return lambda op: op.phase == "optimizer" and op.canonical_name == "lerp"


@register_fault
def no_clipping(job):
    job.max_gradient_norm = None
    return lambda op: "clip_grad_norm_" in op.source
