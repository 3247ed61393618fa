"""A speech model under CTC loss, where one transcript is longer than its audio."""

import torch
from torch import nn

torch.manual_seed(0)

rnn, head = nn.LSTM(5, 8), nn.Linear(8, 7)
opt = torch.optim.Adam([*rnn.parameters(), *head.parameters()], lr=1e-3)
criterion = nn.CTCLoss()
for frames in [12, 11, 3, 12]:
    log_probs = head(rnn(torch.randn(12, 2, 5))[0]).log_softmax(-1)
    text = torch.randint(1, 7, (2, 5))
    loss = criterion(log_probs, text, torch.tensor([12, frames]), torch.tensor([5, 5]))  # origin
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
