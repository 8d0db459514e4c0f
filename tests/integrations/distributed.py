"""Run by torchrun. Prints the losses of a plain and an accelerated model under each wrapper."""

import json

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import opkiln as ok


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(32, 256), nn.Linear(32, 256), nn.Linear(256, 32)

    def forward(self, x):
        return x + self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def train(*wrappers):
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block())
    for wrap in wrappers:
        model = wrap(model)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    torch.manual_seed(1 + dist.get_rank())
    for x in torch.randn(4, 512, 32):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, sorted({each.op for each in ok.acceleration_report(model) if each.taken})


dist.init_process_group("gloo")
results = {
    name: [train(wrap), train(ok.accelerate, wrap), train(wrap, ok.accelerate)]
    for name, wrap in {"DDP": nn.parallel.DistributedDataParallel, "FSDP2": sharded}.items()
}
if dist.get_rank() == 0:
    print(json.dumps(results))
dist.barrier()
dist.destroy_process_group()
