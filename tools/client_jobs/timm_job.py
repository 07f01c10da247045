"""Features that a ResNet collects with hooks."""

import timm
import torch

REQUESTS = 24


def set_up():
    model = timm.create_model("resnet10t", features_only=True, feature_cls="hook").eval()
    images = torch.randn(REQUESTS, 1, 3, 64, 64)

    @torch.no_grad()
    def work(number):
        return [feature.mean((2, 3)) for feature in model(images[number])]

    work.model = model
    return work
