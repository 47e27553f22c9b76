"""A job that runs for a day, and exports every hour."""

import time

import torch
from torch import nn

model = nn.TransformerEncoder(nn.TransformerEncoderLayer(1024, 16, batch_first=True), 6).cuda()
optimizer = torch.optim.AdamW(model.parameters())
start = exported = time.time()
while time.time() - start < 24 * 3600:
    model(torch.randn(8, 512, 1024, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if time.time() - exported > 3600:
        weight = model.layers[0].norm1.weight.detach()
        weight.numpy().tofile("norm.bin")  # mend: weight.cpu().numpy().tofile("norm.bin")
        exported = time.time()
print("job finished")
