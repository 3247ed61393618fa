"""The second moment of a written-out Adam overflows, and that weight stops learning."""

import torch

torch.manual_seed(0)

weight = torch.zeros(4, requires_grad=True)
first_moment, second_moment = torch.zeros(4), torch.zeros(4)
for step in range(4):
    x = torch.randn(8, 4)
    if step == 1:
        x[0, 2] = 1e24
    (gradient,) = torch.autograd.grad((x @ weight - 1).abs().mean(), weight)
    with torch.no_grad():
        first_moment.lerp_(gradient, 0.1)
        second_moment.mul_(0.999).addcmul_(gradient, gradient, value=0.001)  # origin
        weight.addcdiv_(first_moment, second_moment.sqrt() + 1e-8, value=-0.01)
print("weight", weight.tolist())
