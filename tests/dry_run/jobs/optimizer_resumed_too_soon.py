"""The optimizer's state is loaded before the model is moved, which shows only when training goes on."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

model = nn.Sequential(nn.Linear(512, 4096), nn.ReLU(), nn.Linear(4096, 512))
optimizer = torch.optim.Adam(model.parameters())
first = 0
if found := sorted(Path("run").glob("epoch-*.pt")):
    saved = torch.load(found[-1], map_location="cpu")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first = saved["epoch"] + 1
model.cuda()  # mend: model.cuda(), optimizer.load_state_dict(optimizer.state_dict())
Path("run").mkdir(exist_ok=True)
for epoch in range(first, 120):
    for (batch,) in DataLoader(TensorDataset(torch.randn(1_000_000, 512)), 256, shuffle=True):
        optimizer.zero_grad()
        (model(batch.cuda()) - batch.cuda()).square().mean().backward()
        optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
    torch.save(state, f"run/epoch-{epoch:03}.pt")
print("job finished")
