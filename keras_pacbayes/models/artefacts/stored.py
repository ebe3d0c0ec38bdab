"""Predictions that were made elsewhere."""

from typing import Any

import numpy as np

from keras_pacbayes._support.aliases import Nest
from keras_pacbayes.data import spelling
from keras_pacbayes.data.reading.arrays import to_array
from keras_pacbayes.data.reading.class_names import class_numbers
from keras_pacbayes.data.reading.forms import is_table
from keras_pacbayes.models.artefacts.base import Artefact
from keras_pacbayes.models.digests import digest


class StoredPredictions(Artefact):
    """Classes or scores, as numbers or text, in an array or a table. It takes `row_numbers`."""

    kind = "predictions"
    not_checked = (
        "Only labels and predictions were given. Nothing about the model was checked, and neither "
        "copied rows nor rows that it trained on could be detected."
    )

    def __init__(self, predictions: Any) -> None:
        super().__init__()
        if is_table(predictions):
            self.columns = tuple(map(spelling.as_text, predictions.columns))
        self._cells = to_array(predictions, "predictions", may_mix=True)
        self._predictions = class_numbers(self._cells, ())

    def row_numbers(self) -> np.ndarray:
        return np.arange(len(self._predictions))[:, None]

    def run(self, x: Nest) -> Nest:
        return (self._predictions if self.has_scores else self._cells)[x[:, 0]]

    def digests(self) -> dict[str, str]:
        """The same for a class that was read as a number or as its name."""
        values = self._predictions
        parts = [values] if values.dtype.kind == "f" else list(map(spelling.as_text, values.flat))
        return {"predictions": digest(parts)}

    def assumptions(self) -> list[str]:
        return ["One fixed model made each prediction from that row's input alone."]
