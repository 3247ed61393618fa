"""Configure a recording as one target of `compare --on eager --on inductor`, and run a function on that target."""

import contextlib
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opscope.adapters.pytorch import state_snapshot
from opscope.adapters.pytorch.compiler.backward_pass_recorder import BackwardPassRecorder
from opscope.adapters.pytorch.compiler.compiled_call_recorder import CompiledCallRecorder
from opscope.adapters.pytorch.compiler.graph_checker import CompiledGraphChecker
from opscope.adapters.pytorch.compiler.isolated_call_runner import (
    generate_random_output_gradients,
    preserve_rng_grad_and_autocast_state,
)
from opscope.adapters.pytorch.private_api import DYNAMO_MODULE_NAME, tree_leaves, tree_map_only
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.recording.reversible_monkey_patches import PatchStack
from opscope.store.stream_metadata_schema import RunMetadata


class CompileTargetHooks:
    """The hooks for the target "eager", which disables compilation, or "inductor", which checks each graph."""

    def __init__(
        self, tracer: DispatchTracer, patches: PatchStack, target: str, reproducer_directory: Path | None
    ) -> None:
        self._tracer, self._target = tracer, target
        self.call_recorder = CompiledCallRecorder(tracer, patches)
        self.backward_pass_recorder = BackwardPassRecorder(tracer, patches, self.call_recorder)
        self.graph_checker = (
            CompiledGraphChecker(tracer, patches, reproducer_directory) if target == "inductor" else None
        )
        if target == "eager":
            patches.call_after_import(DYNAMO_MODULE_NAME, lambda: patches.enter_context(_force_eager_execution()))

    def write_results(self) -> None:
        """Store the compiled calls and the graph checker's summary in the run's metadata."""
        metadata: RunMetadata = {"compiled_calls": self.call_recorder.calls}
        if self.graph_checker:
            metadata["compiler_audit"] = self.graph_checker.build_summary()
        recorder = self._tracer.recorder
        recorder.call_locked_with_error_handling(lambda: recorder.writer.update_metadata(**metadata))


@contextlib.contextmanager
def _force_eager_execution() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"):
        yield


def seed_all_random_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


class RepeatableFunctionCall:
    """A function with its arguments. Every run starts from the same state, which is restored afterwards."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Detach the arguments: their autograd history is not part of this call.
        detached_arguments = tree_map_only(
            Tensor, lambda value: value.detach().requires_grad_() if value.grad_fn else value, (args, kwargs)
        )
        self._function, (self._args, self._kwargs) = function, detached_arguments
        self._reachable_objects = state_snapshot.find_reachable_objects(function, self._args, self._kwargs)

    @contextlib.contextmanager
    def preserve_state(self) -> Iterator[None]:
        """Restore the RNG states and all reachable objects on exit. Reset the compiler on entry and exit."""
        rng_states = random.getstate(), np.random.get_state()
        torch.compiler.reset()  # A graph that was compiled earlier would bypass the checker.
        try:
            with (
                preserve_rng_grad_and_autocast_state(),
                state_snapshot.restore_object_state_on_exit(self._reachable_objects),
            ):
                yield
        finally:
            random.setstate(rng_states[0])
            np.random.set_state(rng_states[1])
            torch.compiler.reset()

    def run_forward_and_backward(self, target_hooks: CompileTargetHooks) -> None:
        """Call the compiled function, then run a backward pass with random cotangents unless the function ran one
        itself.
        """
        function = self._function
        is_compiled = hasattr(function, "_torchdynamo_orig_callable") or hasattr(function, "_orig_mod")
        is_compiled = is_compiled or getattr(function, "_compiled_call_impl", None) is not None
        result = (target_hooks.call_recorder.wrap_function(function) if is_compiled else torch.compile(function))(
            *self._args, **self._kwargs
        )
        outputs = tree_leaves(result)
        leaves = [
            value
            for value in self._reachable_objects
            if isinstance(value, Tensor) and value.is_leaf and value.requires_grad
        ]
        if (
            not target_hooks.backward_pass_recorder.pass_count
            and leaves
            and (cotangents := generate_random_output_gradients(outputs))
        ):
            torch.autograd.grad(
                [outputs[index] for index in cotangents], leaves, list(cotangents.values()), allow_unused=True
            )
