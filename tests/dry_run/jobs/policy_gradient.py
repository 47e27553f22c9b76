"""On-policy reinforcement learning: rollouts in lists, minibatches, and episodes that are played to test."""

import numpy as np
import torch
from torch import nn

ROLLOUT, UPDATES, device = 2048, 5000, "cuda"
policy = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4)).to(device)
optimizer = torch.optim.Adam(policy.parameters())
random = np.random.default_rng(0)


def observe():
    return random.standard_normal(16, dtype=np.float32)


def play():
    done, length = False, 0
    while not done:
        state = torch.as_tensor(observe())  # mend: state = torch.as_tensor(observe(), device=device)
        policy(state).argmax().item()
        length += 1
        done = length >= 200
    return length


for update in range(1, UPDATES + 1):
    states, actions = [], []
    with torch.no_grad():
        for _ in range(ROLLOUT):
            states.append(torch.as_tensor(observe(), device=device))
            actions.append(torch.distributions.Categorical(logits=policy(states[-1])).sample())
    states, actions = torch.stack(states), torch.stack(actions)
    for indices in torch.randperm(ROLLOUT).split(512):
        optimizer.zero_grad()
        torch.distributions.Categorical(logits=policy(states[indices])).log_prob(
            actions[indices]
        ).mean().backward()
        optimizer.step()
    if update % 250 == 0:
        print(np.mean([play() for _ in range(3)]))
print("job finished")
