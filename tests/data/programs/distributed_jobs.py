"""Distributed jobs on gloo. `torchrun ... distributed_jobs.py OUT JOB...` records each JOB into OUT/JOB in one launch.

A JOB is STRATEGY or STRATEGY-FAULT. The strategy `single` needs no launcher. Faults are injected on rank 1.
"""

import contextlib
import hashlib
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import opscope

STEPS, BATCH, WIDTH, HIDDEN = 3, 12, 10, 24


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, HIDDEN),
            nn.Linear(HIDDEN, WIDTH, bias=False),
        )
        self.head = nn.Linear(WIDTH, 5)  # Its 5 rows do not divide evenly between two ranks.
        self.join = self.enter = lambda x: x

    def forward(self, x):
        return self.head(x + self.join(self.down(self.up(self.enter(self.norm(x))).tanh())))


class AllReduceSum(torch.autograd.Function):
    """All-reduce in the forward pass if `now` is set, and otherwise in the backward pass."""

    @staticmethod
    def forward(context, x, now):
        context.now, x = now, x.clone()
        if now:
            dist.all_reduce(x)
        return x

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()
        if not context.now:
            dist.all_reduce(gradient)
        return gradient, None


def distribute_model(net, strategy, fault, rank, world_size):
    if strategy == "ddp":
        net.join = (lambda x: x * 1.5) if fault == "scale" and rank == 1 else net.join  # scale
        return nn.parallel.DistributedDataParallel(net)
    if strategy == "fsdp":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (world_size,))
        for module in (net.up, net.head, net):
            fully_shard(module, mesh=mesh)
    if strategy in ("dtensor", "megatron"):
        up, down = net.up.weight.detach().chunk(world_size), net.down.weight.detach().chunk(world_size, 1)
        shard_index = 0 if fault == "split" and rank == 1 else rank
    if strategy == "dtensor":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        parallelize_module(
            net, init_device_mesh("cpu", (world_size,)), {"up": ColwiseParallel(), "down": RowwiseParallel()}
        )
        net.down.weight.to_local().data.copy_(down[shard_index])
    if strategy == "megatron":
        net.up.weight, net.up.bias = (
            nn.Parameter(up[rank].clone()),
            nn.Parameter(net.up.bias.chunk(world_size)[rank].clone()),
        )
        net.down.weight = nn.Parameter(down[shard_index].clone())
        net.enter, net.join = (lambda x: AllReduceSum.apply(x, False)), (lambda x: AllReduceSum.apply(x, True))
    if fault == "extra" and rank == 1:
        net.down.register_forward_hook(lambda module, inputs, output: output * 1.5)  # extra
    return net


def average_gradients_manually(net, skipped_name):
    copies = {name: tensor.grad / dist.get_world_size() for name, tensor in net.named_parameters()}
    works = [dist.all_reduce(tensor, async_op=True) for tensor in copies.values()]
    for work, (name, tensor) in zip(works, net.named_parameters(), strict=True):
        work.wait()
        if name != skipped_name:
            tensor.grad.copy_(copies[name])


def train_job(job, recording):
    strategy, _, fault = job.partition("-")
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if strategy != "single" else (0, 1)
    torch.manual_seed(rank if fault == "seed" else 0)
    net, data = Net(), torch.rand(STEPS, BATCH, WIDTH, generator=torch.Generator().manual_seed(1)) + 0.5
    model = distribute_model(net, strategy, fault, rank, world_size)
    optimizer = torch.optim.SGD(model.parameters(), 0.2 if fault == "rate" and rank == 1 else 0.1, 0.9, foreach=False)
    with recording:
        for step, x in enumerate(data):
            x = x.chunk(world_size)[rank] if strategy in ("ddp", "fsdp", "manual") else x
            is_fault_step = rank == 1 and step == 1
            with model.no_sync() if fault == "nosync" and step == 1 else contextlib.nullcontext():
                loss = model((x - 1 if fault == "nan" and is_fault_step else x).log()).square().mean()  # origin
                optimizer.zero_grad()
                loss.backward()
            if strategy == "manual":
                average_gradients_manually(net, "up.bias" if fault == "sync" and is_fault_step else None)
            optimizer.step()
            loss.item()
    parameter_bytes = (
        getattr(parameter, "_local_tensor", parameter).detach().numpy().tobytes() for parameter in model.parameters()
    )
    return hashlib.sha256(b"".join(parameter_bytes)).hexdigest()


def run_pipeline(recording):
    """Send a NaN from rank 1 to rank 0, which is the only rank that uses it."""
    x = torch.linspace(-1, 1, 8)
    with recording:
        if dist.get_rank() == 1:
            dist.send(x.sqrt(), 0)  # sender
        elif dist.get_rank() == 0:
            dist.irecv(x, 1).wait()
            (x * 2).sum().item()


def main(output_directory, *jobs):
    if jobs != ("single",):
        dist.init_process_group("gloo")
    weight_hashes = {}
    for job in jobs:
        recording = opscope.record(Path(output_directory, job), tensors=job == "manual")
        if job == "pipeline":
            run_pipeline(recording)
        else:
            weight_hashes[job] = [train_job(job, recording), train_job(job, contextlib.nullcontext())]
    if jobs != ("single",):
        Path(output_directory, f"bits-{dist.get_rank()}.json").write_text(json.dumps(weight_hashes))
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
