"""Loads of exported programs that overlap fail, and an export makes other threads think that they are compiling."""

from threading import Thread
from typing import Any
from unittest import mock

import torch
import torch.export._trace
from torch._export.serde.serialize import GraphModuleDeserializer

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    x, file, others = torch.ones(2), trial.folder / "model.pt2", list[Thread]()
    deserialize_graph = GraphModuleDeserializer.deserialize_graph

    class Model(torch.nn.Module):
        def forward(self, value: Any) -> Any:
            trial.expect(torch.compiler.is_exporting(), "the exporter does not know that it is exporting")
            trial.interject(
                lambda: trial.expect(not torch.compiler.is_compiling(), "a bystander is 'compiling'")
            ).join()
            return value + 1

    def load() -> None:
        trial.expect_equal(torch.export.load(file).module()(x), x + 1, "a loaded program is wrong")

    def let_another_load(*args: Any) -> Any:
        if not others:
            others.append(Thread())
            others[0] = trial.interject(load)
        return deserialize_graph(*args)

    torch.export.save(torch.export.export(Model(), (x,)), file)
    with mock.patch.object(GraphModuleDeserializer, "deserialize_graph", let_another_load):
        load()
        others[0].join()
