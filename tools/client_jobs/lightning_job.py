"""A sweep whose trials each have a seed and a precision of their own."""

import logging

import lightning
import torch
from torch.utils.data import DataLoader

REQUESTS = 8
logging.disable(logging.WARNING)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1))

    def training_step(self, batch):
        return (self.layers(batch) - 1).square().mean()

    def train_dataloader(self):
        return DataLoader(torch.randn(64, 8), batch_size=4, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def set_up():
    def work(number):
        lightning.seed_everything(number)
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        precision, model = ("32-true", "bf16-true")[number % 2], Regression()
        lightning.Trainer(accelerator="cpu", max_epochs=2, precision=precision, **quiet).fit(model)
        return model.state_dict(), str(torch.get_default_dtype())

    return work
