"""Predictions that were made elsewhere."""

import numpy as np

from keras_pacbayes._support.aliases import Nest
from keras_pacbayes.models.artefacts.base import Artefact
from keras_pacbayes.models.digests import digest


class StoredPredictions(Artefact):
    """Its inputs are `row_numbers`."""

    kind = "predictions"
    not_checked = (
        "Only labels and predictions were given. Nothing about the model was checked, and neither "
        "copied rows nor rows that it trained on could be detected."
    )

    def __init__(self, predictions: np.ndarray) -> None:
        super().__init__()
        self._predictions = predictions

    def row_numbers(self) -> np.ndarray:
        return np.arange(len(self._predictions))[:, None]

    def run(self, x: Nest) -> Nest:
        return self._predictions[x[:, 0]]

    def digests(self) -> dict[str, str]:
        """The same for a class that was read as a number or as its name."""
        values = self._predictions
        parts = [values] if values.dtype.kind == "f" else list(map(str, values.flat))
        return {"predictions": digest(parts)}

    def assumptions(self) -> list[str]:
        return ["One fixed model made each prediction from that row's input alone."]
