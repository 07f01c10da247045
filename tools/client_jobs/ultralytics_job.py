"""Predictions from one YOLO object, each with options of its own."""

import os

import torch

os.environ.update(YOLO_OFFLINE="true", YOLO_CONFIG_DIR=os.getcwd(), YOLO_AUTOINSTALL="false")
from ultralytics import YOLO

REQUESTS = 16


def set_up():
    model, images = YOLO("yolo11n.yaml"), torch.rand(REQUESTS, 1, 3, 64, 64)

    def work(number):
        return model.predict(images[number], conf=0.0, max_det=1 + number, verbose=False)[0].boxes.data

    work.model = model
    return work
