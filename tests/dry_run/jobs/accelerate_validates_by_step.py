"""accelerate with accumulation and a limit on steps, in the shape of diffusers' training scripts."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm.auto import tqdm

MAX_STEPS = 150_000
accelerator = Accelerator(gradient_accumulation_steps=4, mixed_precision="bf16")
model = nn.Sequential(nn.Conv2d(4, 320, 3, padding=1), nn.SiLU(), nn.Conv2d(320, 4, 3, padding=1))
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(TensorDataset(torch.randn(100_001, 4, 64, 64)), 16, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)


@torch.no_grad()
def sample():
    image = torch.randn(8, 4, 64, 64)  # mend: image = torch.randn(8, 4, 64, 64, device=accelerator.device)
    for _ in tqdm(reversed(range(1000))):
        image = image - 0.001 * model(image)
    return image


global_step = 0
for _epoch in range(1000):
    for _step, (latents,) in enumerate(loader):
        with accelerator.accumulate(model):
            noise = torch.randn_like(latents)
            accelerator.backward(F.mse_loss(model(latents + noise), noise))
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            global_step += 1
            if global_step % 5000 == 0:
                accelerator.save_state(f"out/checkpoint-{global_step}")
                sample()
        if global_step >= MAX_STEPS:
            break
    if global_step >= MAX_STEPS:
        break
print("job finished")
