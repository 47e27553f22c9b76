"""Three phases, of which only the middle one is wrong, with early stopping and a progress bar."""

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

device = "cuda"
model = nn.Sequential(nn.Linear(2048, 8192), nn.ReLU(), nn.Linear(8192, 100)).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
inputs, labels = torch.randn(500_001, 2048), torch.randint(100, (500_001,))


def batches(size):
    for start in range(0, len(inputs), size):
        yield inputs[start : start + size].to(device), labels[start : start + size].to(device)


best_loss, bad_epochs = float("inf"), 0
for epoch in trange(300):
    if epoch < 100:
        weights = None
    elif epoch < 200:
        weights = torch.ones(100)  # mend: weights = torch.ones(100, device=device)
    else:
        weights = torch.full((100,), 2.0, device=device)
    for x, y in batches(512):
        loss = F.cross_entropy(model(x), y, weights)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if loss.item() < best_loss:
        best_loss, bad_epochs = loss.item(), 0
        torch.save(model.state_dict(), "best.pt")
    else:
        bad_epochs += 1
    if bad_epochs >= 20:
        break
model.load_state_dict(torch.load("best.pt"))
print("job finished")
