"""A DataLoader worker rescales each image to the unit range, and one image is blank."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Scans(torch.utils.data.Dataset):
    def __init__(self):
        self.images, self.labels = torch.rand(16, 1, 6, 6), torch.randint(2, (16,))
        self.images[10] = 0

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        image = (image - image.min()) / (image.max() - image.min())  # origin
        return image, self.labels[index]


if __name__ == "__main__":
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 2))
    opt = torch.optim.SGD(net.parameters(), lr=0.05)
    for x, y in torch.utils.data.DataLoader(Scans(), batch_size=4, num_workers=1):
        loss = F.cross_entropy(net(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
    print("final loss", loss.item())
