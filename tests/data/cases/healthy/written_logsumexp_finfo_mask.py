"""A stable float16 logsumexp and softmax over scores whose masks overflow to -inf."""

import torch

torch.manual_seed(0)

scores = (torch.randn(4, 8, 8) * 50).half()
causal_mask = torch.full((8, 8), torch.finfo(torch.float16).min).half().triu(1)
padding_mask = (torch.arange(8) >= 6).half() * -1e9
scores = scores + causal_mask + padding_mask
peak = scores.amax(-1, keepdim=True)
log_total = (scores - peak).exp().sum(-1, keepdim=True).log() + peak
print("context", ((scores - log_total).exp() @ torch.randn(4, 8, 4).half()).norm().item())
