"""Represent a faulty weight or input as an operator, so that reports treat both alike."""

from opscope.store.op_and_tensor import Op, Tensor
from opscope.store.schema import WEIGHT_ROLES


def make_placeholder_op(tensor: Tensor, consumer: Op | None) -> Op:
    """Return an `Op` without an id for `tensor`, with the source location of `consumer`, its first consumer."""
    consumer = consumer or Op(None, "", tensor.rank, tensor.step, "setup")
    is_weight = tensor.role in WEIGHT_ROLES
    return Op(
        None,
        "parameter" if is_weight else "input",
        tensor.rank,
        tensor.step,
        consumer.phase,
        tensor.name,
        consumer.model,
        (tensor.name or "").rpartition(".")[0] if is_weight else consumer.module,
        consumer.file,
        consumer.line,
        consumer.source,
        consumer.library_file,
        consumer.library_line,
        consumer.library_source,
    )
