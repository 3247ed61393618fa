"""A background thread computes log spectra for the training loop, and one clip is silent."""

import queue
import threading

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

clips = torch.randn(4, 6, 32)
clips[2, 3] = 0
batches = queue.Queue(maxsize=2)


def prefetch():
    for clip in clips:
        power = torch.fft.rfft(clip).abs().square()
        decibels = 10 * power.log10()  # origin
        batches.put(decibels / 20)
    batches.put(None)


net = nn.Sequential(nn.LayerNorm(17), nn.Linear(17, 2))
opt = torch.optim.SGD(net.parameters(), lr=0.05)
thread = threading.Thread(target=prefetch)
thread.start()
while (x := batches.get()) is not None:
    loss = F.cross_entropy(net(x), torch.arange(6) % 2)
    opt.zero_grad()
    loss.backward()
    opt.step()
thread.join()
print("final loss", loss.item())
