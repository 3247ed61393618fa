"""Embeddings with a huge component are normalized to zero under inference mode."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)

with torch.inference_mode():
    embeddings = torch.randn(2, 5, 16)
    embeddings[1, 3, 0] = 1e22
    unit_vectors = F.normalize(embeddings, dim=-1)  # origin
    flat = unit_vectors.transpose(0, 1).reshape(10, 16)
    print("nearest", (flat @ flat.T).topk(2).indices.tolist())
