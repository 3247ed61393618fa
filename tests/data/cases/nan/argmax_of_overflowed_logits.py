"""Several float16 logits overflow, and argmax picks the first of them instead of the largest."""

import torch

torch.manual_seed(0)

hidden, weight = torch.full((1, 16), 200.0).half(), (torch.arange(10.0)[:, None].expand(10, 16) * 4).half()
logits = hidden @ weight.T  # origin
print("token", logits.argmax(-1).item())
