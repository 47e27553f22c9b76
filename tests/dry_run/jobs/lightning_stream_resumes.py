"""Lightning on an endless stream with `max_steps`, which resumes from its last checkpoint."""

import lightning as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, IterableDataset


class Stream(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(1024)


class Whitening(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))
        self.mean = None

    def training_step(self, batch, batch_idx):
        if self.mean is None:
            self.mean = batch.mean(0)
        return (self.net(batch - self.mean) - batch).square().mean()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["mean"] = self.mean.cpu()

    def on_load_checkpoint(self, checkpoint):
        self.mean = checkpoint["mean"]  # mend: self.mean = checkpoint["mean"].cuda()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


saving = ModelCheckpoint("checkpoints", every_n_train_steps=10_000, save_last=True)
trainer = pl.Trainer(max_steps=1_000_000, callbacks=[saving], logger=False)
trainer.fit(Whitening(), DataLoader(Stream(), 32), ckpt_path="last")
print("job finished")
