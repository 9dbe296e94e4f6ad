"""What `drrsim render` says when it has finished."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from drrsim.cli.display import print_json, printable
from drrsim.errors import InputError

if TYPE_CHECKING:
    from drrsim.io.output import Batch, Destination

_NOTABLE_TRUNCATION = 0.01


@dataclass
class RenderSummary:
    settings: dict[str, Any]
    blank_views: int = 0
    empty_labels: int = 0
    truncated_views: int = 0
    max_truncated_share: float = 0.0

    def add(self, batch: "Batch") -> None:
        self.blank_views += int((~batch.layers["line_integral"].any(axis=(1, 2))).sum())
        if "label" in batch.layers:
            self.empty_labels += int((~batch.layers["label"].any(axis=(1, 2))).sum())
        shares = batch.facts["truncated_share"]
        self.truncated_views += int((shares > _NOTABLE_TRUNCATION).sum())
        self.max_truncated_share = max(self.max_truncated_share, float(shares.max()))

    def refuse_if_blank(self) -> None:
        if self.blank_views == self.settings["views"]:
            raise InputError(
                f"no ray meets the patient; check --shift and the isocentre, {self._isocenter()}"
            )

    def show(self, destination: "Destination", seconds: float, as_json: bool) -> None:
        settings, path = self.settings, destination.path
        if as_json:
            counts = {name: value for name, value in vars(self).items() if name != "settings"}
            print_json({"output": str(path), "seconds": seconds, **settings, **counts})
            return
        views, (rows, columns) = settings["views"], settings["shape"]
        what = f"{views} view{'s' * (views > 1)} of {rows}×{columns}"
        print(f"Wrote {what} to {printable(path)} in {seconds:.1f} s, on {settings['backend']}.")
        print(f"The patient lies {settings['position']}, with the isocentre at {self._isocenter()}.")
        if settings.get("phase"):
            print(f"This is phase {printable(settings['phase'])} of a 4D-CT; --phase chooses another.")
        truncation = (
            f"up to {self.max_truncated_share:.0%} of the rays cross the CT's cut ends inside the patient, "
            "and so look too bright"
        )
        for count, remark in (
            (self.blank_views, "no ray meets the patient"),
            (self.empty_labels, "the label is empty"),
            (self.truncated_views, truncation),
        ):
            if count:
                print(f"In {count} of the views, {remark}.")
        if destination.is_folder:
            print(f"Look at {printable(path / 'contact_sheet.png')}")

    def _isocenter(self) -> str:
        return "({:.1f}, {:.1f}, {:.1f}) mm LPS".format(*self.settings["isocenter_mm"])
