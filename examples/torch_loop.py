"""A plain PyTorch loop that learns to segment a tumour. It also runs under torchrun."""

import os

import torch
from torch import distributed, nn

import drrsim
from drrsim.data import Loader, Recipe

torch.manual_seed(0)
is_distributed = "RANK" in os.environ
if is_distributed:
    distributed.init_process_group()

patient = drrsim.phantoms.thorax(seed=0, spacing_mm=4)  # or drrsim.load("ct-folder/", target="GTV")
recipe = Recipe("segmentation", size_px=32, reuse=2)
training = Loader(recipe, patient, batch_size=8, samples=160)
validation = Loader(recipe, patient, samples=32, split="validation", rank=0, world_size=1)

network = nn.Sequential(nn.Conv2d(1, 8, 9, padding=4), nn.ReLU(), nn.Conv2d(8, 1, 9, padding=4))
network.to(training.device)
model = nn.parallel.DistributedDataParallel(network) if is_distributed else network
optimiser, criterion = torch.optim.Adam(model.parameters(), 0.01), nn.BCEWithLogitsLoss()

for epoch in range(3):
    for batch in training:
        loss = criterion(model(batch["image"]), batch["label"])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    with torch.no_grad():
        losses = [criterion(network(batch["image"]), batch["label"]) for batch in validation]
    if not is_distributed or distributed.get_rank() == 0:
        print(f"epoch {epoch}: validation loss {torch.stack(losses).mean():.3f}")

if is_distributed:
    distributed.destroy_process_group()
