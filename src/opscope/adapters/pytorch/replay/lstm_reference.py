"""oneDNN's LSTM layer and its backward pass in NumPy float64, for which PyTorch has no kernel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

_LSTM_MODE = 2
_FORWARD_ARGUMENTS = ("input", "weight0", "weight1", "weight2", "weight3", "hx_", "cx_")
_BACKWARD_ARGUMENTS = ("input", "weight1", "weight2", "weight3", "weight4", "hx_", "cx_tmp")

LstmOutputs = list[np.ndarray | None]


class _LstmTimeStep(NamedTuple):
    time_index: int
    previous_hidden: np.ndarray
    previous_cell: np.ndarray
    gates: list[np.ndarray]
    """Input, forget, candidate and output, after their activations."""
    cell: np.ndarray
    hidden: np.ndarray


def _get_tensor(arguments: dict[str, Any], inputs: Sequence[np.ndarray], name: str) -> np.ndarray:
    """Return 0 for an optional gradient that is absent."""
    return np.asarray(inputs[arguments[name]["tensor"]] if arguments.get(name) else 0, np.float64)


def _compute_sigmoid(x: np.ndarray) -> np.ndarray:
    sigmoid: np.ndarray = np.exp(-np.logaddexp(0, -x))
    return sigmoid


def _run_lstm_time_steps(arguments: dict[str, Any], tensors: list[np.ndarray]) -> list[_LstmTimeStep]:
    """The sequence is always time-major here: `lstm` has already transposed a batch-first input."""
    sequence, input_weight, hidden_weight, input_bias, hidden_bias, hidden, cell = tensors
    bias = input_bias + hidden_bias if arguments["has_biases"] else 0
    steps = []
    for time_index in range(len(sequence))[:: -1 if arguments["reverse"] else 1]:
        preactivations = np.split(sequence[time_index] @ input_weight.T + hidden @ hidden_weight.T + bias, 4, -1)
        gates = [
            np.tanh(preactivation) if index == 2 else _compute_sigmoid(preactivation)
            for index, preactivation in enumerate(preactivations)
        ]
        next_cell = gates[1] * cell + gates[0] * gates[2]
        steps.append(_LstmTimeStep(time_index, hidden, cell, gates, next_cell, gates[3] * np.tanh(next_cell)))
        hidden, cell = steps[-1].hidden, next_cell
    return steps


def _compute_lstm_forward(arguments: dict[str, Any], inputs: Sequence[np.ndarray]) -> LstmOutputs:
    steps = _run_lstm_time_steps(arguments, [_get_tensor(arguments, inputs, name) for name in _FORWARD_ARGUMENTS])
    output = np.stack([step.hidden for step in sorted(steps, key=lambda step: step.time_index)])
    return [output, steps[-1].hidden, steps[-1].cell]


def _compute_lstm_backward(arguments: dict[str, Any], inputs: Sequence[np.ndarray]) -> LstmOutputs:
    tensors = [_get_tensor(arguments, inputs, name) for name in _BACKWARD_ARGUMENTS]
    sequence, input_weight, hidden_weight = tensors[:3]
    output_gradient, hidden_gradient, cell_gradient = (
        _get_tensor(arguments, inputs, name) for name in ("grad_output", "grad_hy", "grad_cy")
    )
    sequence_gradient, input_weight_gradient, hidden_weight_gradient = map(np.zeros_like, tensors[:3])
    bias_gradient = np.zeros(len(input_weight))
    for step in reversed(_run_lstm_time_steps(arguments, tensors)):
        input_gate, forget_gate, candidate, output_gate = step.gates
        hidden_gradient = hidden_gradient + (output_gradient[step.time_index] if output_gradient.ndim else 0)
        cell_activation = np.tanh(step.cell)
        cell_gradient = cell_gradient + hidden_gradient * output_gate * (1 - cell_activation**2)
        gate_gradients = [
            cell_gradient * candidate * input_gate * (1 - input_gate),
            cell_gradient * step.previous_cell * forget_gate * (1 - forget_gate),
            cell_gradient * input_gate * (1 - candidate**2),
            hidden_gradient * cell_activation * output_gate * (1 - output_gate),
        ]
        preactivation_gradient = np.concatenate(gate_gradients, -1)
        sequence_gradient[step.time_index] = preactivation_gradient @ input_weight
        input_weight_gradient += preactivation_gradient.T @ sequence[step.time_index]
        hidden_weight_gradient += preactivation_gradient.T @ step.previous_hidden
        bias_gradient += preactivation_gradient.sum(0)
        hidden_gradient, cell_gradient = preactivation_gradient @ hidden_weight, cell_gradient * forget_gate
    bias_gradients = [bias_gradient if arguments["has_biases"] else None] * 2
    weight_gradients = [input_weight_gradient, hidden_weight_gradient, *bias_gradients]
    return [sequence_gradient, *weight_gradients, hidden_gradient, cell_gradient]


LSTM_KERNELS: dict[str, Callable[[dict[str, Any], Sequence[np.ndarray]], LstmOutputs]] = {
    "aten.mkldnn_rnn_layer": _compute_lstm_forward,
    "aten.mkldnn_rnn_layer_backward": _compute_lstm_backward,
}


def rerun_lstm(type_name: str, arguments: dict[str, Any], inputs: Sequence[np.ndarray]) -> LstmOutputs | None:
    """Return None for another cell type or for packed sequences."""
    if arguments["mode"] != _LSTM_MODE or arguments["batch_sizes"]:
        return None
    return LSTM_KERNELS[type_name](arguments, inputs)
