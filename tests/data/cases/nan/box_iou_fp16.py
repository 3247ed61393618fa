"""Box areas overflow float16, so the IoU of overlapping boxes is zero."""

import torch

torch.manual_seed(0)

sizes = torch.tensor([[300.0, 300.0], [100.0, 200.0], [50.0, 50.0]]).half()
areas = sizes.prod(1)  # origin
intersections = torch.minimum(sizes[:1], sizes[1:]).prod(1)
ious = intersections / (areas[:1] + areas[1:] - intersections)
print("matches", (ious > 0.2).tolist())
