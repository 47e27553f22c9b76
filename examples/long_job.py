"""Days of training for a language model of 1.3 billion weights. On a GPU it crashes after several hours.

Do not give this to `python`: it needs 30 GiB. Give it to `torchstray dry-run`.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, CONTEXT, STEPS = 32_000, 2048, 1024, 2_000_000


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, dropout=0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 24, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.banned = torch.arange(VOCABULARY) < 3

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        return self.head(self.layers(self.embedding(tokens), mask, is_causal=True))

    @torch.no_grad()
    def next_token(self, tokens):
        return self(tokens)[:, -1].masked_fill(self.banned, -torch.inf).argmax(-1)


model = LanguageModel().to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)

for step in range(1, STEPS + 1):
    batch = torch.randint(VOCABULARY, (4, CONTEXT + 1), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 100_000 == 0:
        model.next_token(batch[:, :16])
        Path("checkpoints").mkdir(exist_ok=True)
        torch.save(model.state_dict(), f"checkpoints/{step}.pt")
