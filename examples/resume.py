"""It trains well on a GPU. When it is started again to resume, it crashes in its first step."""

from pathlib import Path

import torch
from torch import nn

CHECKPOINT = Path("last.pt")

model = nn.Sequential(nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 1024))
optimizer = torch.optim.AdamW(model.parameters())
first_epoch = 0
if CHECKPOINT.exists():
    saved = torch.load(CHECKPOINT, map_location="cpu")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first_epoch = saved["epoch"] + 1
model.to("cuda")

for epoch in range(first_epoch, 100):
    for _ in range(5000):
        batch = torch.randn(256, 1024, device="cuda")
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, CHECKPOINT)
