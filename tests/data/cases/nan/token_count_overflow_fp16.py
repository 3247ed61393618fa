"""A float16 count of tokens overflows, so the mean loss is reported as zero."""

import torch

torch.manual_seed(0)

losses, mask = torch.rand(80, 1000).half() / 10, torch.ones(80, 1000).half()
total = (losses * mask).sum()
token_count = mask.sum()  # origin
print("loss", (total / token_count).item())
