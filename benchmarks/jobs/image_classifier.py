"""Trains, validates and saves a small convolutional network. The arguments are epochs and training images."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

EPOCHS, IMAGES = map(int, sys.argv[1:])


class Images(Dataset):
    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.rand(3, 224, 224), index % 1000


layers = [nn.Conv2d(3, 64, 7, 2), nn.ReLU(), nn.Conv2d(64, 512, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
model = nn.Sequential(*layers, nn.Linear(512, 1000)).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
best = 0
for _ in range(EPOCHS):
    for images, labels in DataLoader(Images(IMAGES), 256, shuffle=True):
        optimizer.zero_grad()
        F.cross_entropy(model(images.cuda()), labels.cuda()).backward()
        optimizer.step()
    right = 0
    with torch.no_grad():
        for images, labels in DataLoader(Images(IMAGES // 25), 256):
            right += (model(images.cuda()).argmax(1).cpu() == labels).sum().item()
    if right > best:
        best = right
        torch.save(model.state_dict(), "best.pt")
