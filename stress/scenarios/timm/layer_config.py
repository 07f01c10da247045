"""A model that is created beside an exportable one loses fused attention."""

from threading import Event
from types import SimpleNamespace

import timm
from timm.layers import is_exportable

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    is_building, has_looked = Event(), Event()

    @timm.models.register_model
    def paused_model(**options: object) -> SimpleNamespace:
        is_building.set()
        has_looked.wait(30)
        return SimpleNamespace(is_exportable=is_exportable())

    def export() -> None:
        model = timm.create_model("paused_model", exportable=True)
        trial.expect(model.is_exportable, "the model is not built for export")

    def create() -> None:
        try:
            is_building.wait(30)
            model = timm.create_model("test_vit")
        finally:
            has_looked.set()
        trial.expect(model.blocks[0].attn.fused_attn, "a bystander's model was built for export")

    trial.together(export, create)
    trial.expect(not is_exportable(), "models are built for export from now on")
