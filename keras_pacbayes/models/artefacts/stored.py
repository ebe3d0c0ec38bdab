"""Predictions that were made elsewhere."""

import numpy as np

from keras_pacbayes._support.aliases import Nest
from keras_pacbayes.data.reading.class_names import is_text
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
        values = self._predictions
        return {"predictions": digest([*map(str, values.flat)] if is_text(values) else [values])}

    def assumptions(self) -> list[str]:
        return ["One fixed model made each prediction from that row's input alone."]
