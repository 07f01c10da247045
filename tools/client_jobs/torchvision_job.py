"""Faster R-CNN, which stores its anchors in each call and is right on stock."""

import torch
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn as faster_rcnn

REQUESTS = 12


def set_up():
    model = faster_rcnn(weights=None, weights_backbone=None, min_size=96, max_size=96, box_score_thresh=0.0).eval()
    images = torch.rand(REQUESTS, 3, 64, 64)

    @torch.no_grad()
    def work(number):
        return model([images[number]])

    work.model = model
    return work
