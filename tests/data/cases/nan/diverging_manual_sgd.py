"""Least squares by hand-written gradient descent on unscaled features, with too high a learning rate."""

import torch

torch.manual_seed(0)

x = 10 * torch.randn(64, 5)
y = x @ torch.randn(5)
w = torch.zeros(5, requires_grad=True)
for _ in range(40):
    residual = x @ w - y
    loss = residual.square().mean()  # origin
    loss.backward()
    with torch.no_grad():
        w -= 0.5 * w.grad
        w.grad.zero_()
    print("loss", loss.item())
