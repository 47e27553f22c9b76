"""Two loaders in step, features gathered into an array by index, and a state that fits only full batches."""

import itertools

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

BATCH, device = 128, torch.device("cuda")
source = DataLoader(TensorDataset(torch.randn(600_000, 20, 64)), BATCH, shuffle=True, drop_last=True)
target = DataLoader(TensorDataset(torch.randn(400_050, 20, 64)), BATCH)
model = nn.GRU(64, 512, batch_first=True).to(device)
optimizer = torch.optim.RMSprop(model.parameters())
for _ in range(50):
    bar = tqdm(enumerate(zip(source, itertools.cycle(target))), total=len(source))
    for i, ((a,), (b,)) in bar:
        (model(a.to(device))[1].mean() - model(b.to(device))[1].mean()).square().backward()
        if (i + 1) % 8 == 0:
            optimizer.step()
            optimizer.zero_grad()

features, state = np.zeros((len(target.dataset), 512), np.float32), torch.zeros(1, BATCH, 512, device=device)
with torch.no_grad():
    for i, (batch,) in enumerate(target):
        if len(batch) != BATCH:
            state = torch.zeros(1, len(batch), 512)  # mend: state = state[:, : len(batch)].contiguous()
        features[i * BATCH : (i + 1) * BATCH] = model(batch.to(device), state)[1][0].cpu().numpy()
print("job finished")
