"""The Faster R-CNN that the dual-panel paper compares itself with."""

import torch
from torch import Tensor, nn

from drrsim.arguments import one_of, whole
from drrsim.errors import BackendError
from drrsim.models.shapes import check_images

_DEPTHS = ("18", "34", "50", "101")
_HEAD_WIDTHS = 4
# A target is a small part of a radiograph, so the anchors start finer than those for photographs.
_ANCHORS_PX = (8, 16, 32, 64, 128)


class Detector(nn.Module):
    """Gives the best box of each image, `[B, 5]`: left, top, right, bottom and its score, or zeros.

    `depth` is the ResNet's, `width` that of its feature pyramid, and `proposals` the boxes that it weighs.
    """

    def __init__(self, *, depth: int = 50, width: int = 256, proposals: int = 512) -> None:
        super().__init__()
        try:
            from torchvision import models
            from torchvision.models import detection
        except (ImportError, RuntimeError) as error:
            raise BackendError(
                f"faster-rcnn needs a torchvision built for this torch; install drrsim[detection] ({error})"
            ) from None

        resnet = models.get_model(f"resnet{one_of('depth', str(depth), _DEPTHS)}")
        stages = {f"layer{stage + 1}": str(stage) for stage in range(4)}
        stage_widths = [resnet.inplanes >> (3 - stage) for stage in range(4)]
        width, proposals = whole("width", width, 1, 1024), whole("proposals", proposals, 4, 4096)
        self.rcnn = detection.FasterRCNN(
            detection.backbone_utils.BackboneWithFPN(resnet, stages, stage_widths, width),
            rpn_anchor_generator=detection.rpn.AnchorGenerator(
                [(side,) for side in _ANCHORS_PX], [(0.5, 1.0, 2.0)] * len(_ANCHORS_PX)
            ),
            box_head=detection.faster_rcnn.TwoMLPHead(width * 7**2, _HEAD_WIDTHS * width),
            box_predictor=detection.faster_rcnn.FastRCNNPredictor(_HEAD_WIDTHS * width, 2),
            rpn_post_nms_top_n_train=4 * proposals,
            rpn_post_nms_top_n_test=2 * proposals,
            box_batch_size_per_image=proposals,
            box_detections_per_img=1,
        )

    def forward(self, images: Tensor) -> Tensor:
        boxes = images.new_zeros((len(images), 5))
        for box, found in zip(boxes, self.rcnn(self._as_photographs(images)), strict=True):
            if len(found["scores"]):
                box[:4], box[4] = found["boxes"][0], found["scores"][0]
        return boxes

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """In training mode only. `labels` are masks of the images' shape."""
        targets = []
        for label in labels[:, 0]:
            pixels = (label > 0.5).nonzero().flip(1)
            corners = [torch.cat([pixels.amin(0), pixels.amax(0) + 1])] if len(pixels) else []
            boxes = torch.stack(corners) if corners else pixels.new_zeros((0, 4))
            targets.append({"boxes": boxes.float(), "labels": pixels.new_ones(len(boxes))})
        return torch.stack([*self.rcnn(self._as_photographs(images), targets).values()]).sum()

    def _as_photographs(self, images: Tensor) -> list[Tensor]:
        check_images(images, 1)
        # Or torchvision would enlarge every image to 800 pixels.
        self.rcnn.transform.min_size = (min(images.shape[2:]),)
        self.rcnn.transform.max_size = max(images.shape[2:])
        return list(images.expand(-1, 3, -1, -1))


def box_masks(boxes: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`[B, 1, H, W]`: the share of each pixel that its box covers."""
    rows, columns = (
        (
            torch.minimum(edges + 1, boxes[:, 2 + axis, None]) - torch.maximum(edges, boxes[:, axis, None])
        ).clamp(min=0)
        for axis, edges in ((1, torch.arange(shape[0]).to(boxes)), (0, torch.arange(shape[1]).to(boxes)))
    )
    return (rows[:, :, None] * columns[:, None])[:, None]
