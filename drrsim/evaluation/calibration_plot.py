"""A device's measured noise, beside that of its fitted profile."""

import numpy as np
from matplotlib.figure import Figure

from drrsim.fluoro import Degradation, FlatPanel
from drrsim.fluoro.noise_maps import NoiseMaps

_MEASURES = {"probability": "Probability of more than 2 greys", "amplitude": "Mean absolute deviation, greys"}


def calibration_figure(
    degradation: Degradation | FlatPanel, measured: NoiseMaps, simulated: NoiseMaps
) -> Figure:
    figure = Figure((15, 6.2), layout="constrained")
    grid, bins = figure.subplots(2, 5), measured.bins()
    for (name, title), (*pictures, by_grey, by_radius, _) in zip(_MEASURES.items(), grid, strict=True):
        low, high = np.quantile(getattr(measured, name)[measured.inside], (0.01, 0.99))
        for axes, maps, kind in zip(pictures, (measured, simulated), ("measured", "simulated"), strict=True):
            shown = axes.imshow(np.where(measured.inside, getattr(maps, name), np.nan), vmin=low, vmax=high)
            axes.set(title=f"{name.capitalize()}, {kind}", xticks=[], yticks=[])
        figure.colorbar(shown, ax=pictures, shrink=0.8)
        for axes, (along, (places, masks)) in zip((by_grey, by_radius), bins.items(), strict=True):
            own, drawn = (
                np.array([getattr(maps, name)[mask].mean() for mask in masks])
                for maps in (measured, simulated)
            )
            axes.fill_between(places, 0.9 * own, 1.1 * own, color="0.9", label="within 10 %")
            axes.plot(places, own, "o", color="black", markersize=4, label="measured")
            axes.plot(places, drawn, color="#d9480f", label="simulated")
            axes.set(xlabel={"grey": "mean grey", "radius": "radius, pixels"}[along], ylim=(0, None))
        by_grey.set(ylabel=title)
    grid[0, 2].legend(frameon=False)
    mean, curves = grid[:, 4]
    mean.imshow(measured.mean, cmap="gray")
    mean.set(title="The mean frame", xticks=[], yticks=[])
    if isinstance(degradation, Degradation):
        for name in _MEASURES:
            curves.plot(getattr(degradation, name).by_grey, label=name)
        curves.set(title="Fitted curves", xlabel="grey", ylim=(0, 1.05))
        curves.legend(frameon=False)
    else:
        facts = f"{degradation.dose_ugy:.3g} µGy a frame\n{degradation.photons:,.0f} photons a pixel"
        curves.text(
            0.5, 0.5, f"{facts}\nelectronic_sd {degradation.electronic_sd:.3g}", ha="center", va="center"
        )
        curves.set_axis_off()
    return figure
