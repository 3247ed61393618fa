"""A float16 norm is tested for overflow, and its rows are recomputed in float32."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)

x = torch.randn(6, 32).half()
x[2] *= 500
norms = x.square().sum(-1, keepdim=True).sqrt()
unit_vectors = torch.where(norms.isinf(), F.normalize(x.float()).half(), x / norms)
print("lengths", unit_vectors.norm(dim=-1).tolist())
