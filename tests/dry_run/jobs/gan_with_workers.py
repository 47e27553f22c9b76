"""A GAN as a class: an endless generator over a loader with workers, and a penalty that starts late."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Faces(Dataset):
    def __len__(self):
        return 70_000

    def __getitem__(self, index):
        assert torch.utils.data.get_worker_info() is not None
        return torch.rand(3, 32, 32)


def forever(loader):
    while True:
        yield from loader


class Training:
    def __init__(self, device):
        self.device, self.iteration = device, 0
        self.generator = nn.Sequential(nn.Linear(512, 3072), nn.Unflatten(1, (3, 32, 32))).to(device)
        self.critic = nn.Sequential(nn.Flatten(), nn.Linear(3072, 512), nn.ReLU(), nn.Linear(512, 1)).to(
            device
        )
        self.optimizers = [torch.optim.Adam(each.parameters()) for each in (self.generator, self.critic)]
        self.batches = forever(DataLoader(Faces(), 32, shuffle=True, num_workers=8, drop_last=True))

    def penalty(self, real, fake):
        share = torch.rand(32, 1, 1, 1)  # mend: share = torch.rand(32, 1, 1, 1, device=self.device)
        mixed = (share * real + (1 - share) * fake).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(mixed).sum(), mixed, create_graph=True)
        return slope.square().mean()

    def step(self):
        real = next(self.batches).to(self.device)
        fake = self.generator(torch.randn(32, 512, device=self.device))
        loss = F.softplus(self.critic(fake.detach())).mean() + F.softplus(-self.critic(real)).mean()
        if 50_000 <= self.iteration and not self.iteration % 16:  # noqa: SIM300
            loss = loss + self.penalty(real, fake.detach())
        (loss + F.softplus(-self.critic(fake)).mean()).backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.iteration += 1

    def run(self, iterations):
        while self.iteration < iterations:
            self.step()
        torch.save(self.generator.state_dict(), "generator.pt")


if __name__ == "__main__":
    Training(torch.device("cuda")).run(800_000)
    print("job finished")
