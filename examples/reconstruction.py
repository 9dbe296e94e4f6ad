"""Reconstructs a phantom from 60 cone-beam views with a torch optimiser."""

import torch

import drrsim

patient = drrsim.phantoms.thorax(seed=0, spacing_mm=8)
renderer = drrsim.Renderer(patient, extend=False)
views = drrsim.Imager.linac(shape=(64, 64), pixel_mm=11).views(gantry=range(0, 360, 6))
measured = torch.as_tensor(renderer.project(views))
truth = torch.as_tensor(renderer.attenuation.per_mm(patient.ct).array)

volume = torch.zeros(patient.ct.shape, requires_grad=True)
optimiser = torch.optim.Adam([volume], lr=2e-3)
for step in range(41):
    loss = (renderer.project(views, attenuation=volume) - measured).square().mean()
    if step % 10 == 0:
        print(f"step {step}: relative error {(volume.detach() - truth).norm() / truth.norm():.3f}")
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    volume.data.clamp_(min=0)
