"""Blockwise attention whose running maximum starts at -inf and decays to zero through exp."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)

q, k, v = torch.randn(3, 12, 8)
peak, total, out = torch.full((12, 1), -torch.inf), torch.zeros(12, 1), torch.zeros(12, 8)
for start in range(0, 12, 4):
    scores = q @ k[start : start + 4].T / 8**0.5
    scores += torch.where(torch.arange(start, start + 4) > torch.arange(12)[:, None], -torch.inf, 0.0)
    new_peak = torch.maximum(peak, scores.amax(1, keepdim=True))
    decay, weights = (peak - new_peak).exp(), (scores - new_peak).exp()
    total = total * decay + weights.sum(1, keepdim=True)
    out = out * decay + weights @ v[start : start + 4]
    peak = new_peak
out /= total
torch.testing.assert_close(out, F.scaled_dot_product_attention(q, k, v, is_causal=True))
print("output norm", out.norm().item())
