"""Lightning, with one patient of a cohort left out. Its checkpoints hold the loader's position."""

import lightning
import torch
from torch import nn

import drrsim
from drrsim.data import Cohort, Loader, Recipe


class Denoiser(lightning.LightningModule):
    def __init__(self, splits):
        super().__init__()
        self.splits, self.recipe = splits, Recipe("restoration", size_px=32)
        self.network = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))

    # Made here, each process's loaders render on that process's device.
    def train_dataloader(self):
        return Loader(self.recipe, self.splits.training, batch_size=8, samples=160, device=self.device)

    def test_dataloader(self):
        return Loader(self.recipe, self.splits.test, samples=32, device=self.device)

    def training_step(self, batch):
        return nn.functional.l1_loss(self.network(batch["image"]), batch["clean"])

    def test_step(self, batch):
        self.log("test_error", self.training_step(batch), batch_size=len(batch["image"]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    # Or Cohort(["ct-1/", "ct-2/", "ct-3/"], target="GTV").
    cohort = Cohort(drrsim.phantoms.thorax(seed, spacing_mm=6) for seed in range(3))
    model = Denoiser(next(cohort.leave_one_out()))
    trainer = lightning.Trainer(max_epochs=3, logger=False, enable_progress_bar=False)
    trainer.fit(model)
    print(f"test error {trainer.test(model, verbose=False)[0]['test_error']:.3f}")
