"""Lightning, with validation every fifth epoch and a callback that samples every 5,000 steps."""

import lightning as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Images(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.rand(3, 64, 64)


class Autoencoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(12288, 8192), nn.ReLU(), nn.Linear(8192, 128))
        self.decoder = nn.Sequential(nn.Linear(128, 8192), nn.ReLU(), nn.Linear(8192, 12288))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.decoder(self.encoder(batch)), batch.flatten(1))

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Samples(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step % 5000 == 0 and trainer.global_step > 0:
            noise = torch.randn(4, 128)  # mend: noise = torch.randn(4, 128, device=module.device)
            module.decoder(noise)


best = ModelCheckpoint("checkpoints", monitor="val_loss")
trainer = pl.Trainer(
    max_epochs=200, check_val_every_n_epoch=5, accumulate_grad_batches=2, callbacks=[Samples(), best]
)
trainer.fit(Autoencoder(), DataLoader(Images(200_003), 64, shuffle=True), DataLoader(Images(200_000), 64))
Autoencoder.load_from_checkpoint(best.best_model_path)
assert (trainer.current_epoch, trainer.global_step) == (200, 200 * 1563)
print("job finished")
