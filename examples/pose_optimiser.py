"""Finds a pose with a loss of your own and a torch optimiser. `drrsim.register` needs neither."""

import torch

import drrsim
from drrsim.geometry import rigid_pose

patient = drrsim.phantoms.thorax(seed=0, spacing_mm=4)
renderer = drrsim.Renderer(patient)
views = drrsim.Imager.linac(shape=(128, 128), pixel_mm=3.2).views(gantry=[0, 90])
true_shift_mm = torch.tensor([8.0, -5.0, 6.0])
measured = renderer.project(views, pose=rigid_pose(true_shift_mm, (3, 0, -2), patient.isocenter))

shift_mm, rotation_deg = torch.zeros(3, requires_grad=True), torch.zeros(3, requires_grad=True)
optimiser = torch.optim.Rprop([shift_mm, rotation_deg], lr=0.5)
for step in range(61):
    images = renderer.project(views, pose=rigid_pose(shift_mm, rotation_deg, patient.isocenter))
    if step % 20 == 0:
        print(f"step {step}: error {(shift_mm.detach() - true_shift_mm).norm():.2f} mm")
    optimiser.zero_grad()
    (images - measured).square().mean().backward()
    optimiser.step()
