"""The predictors that run outside Keras."""

from collections.abc import Sequence

import numpy as np

from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.data.reading.arrays import Batch
from keras_pacbayes.forward.attack import Threat
from keras_pacbayes.forward.evaluator import Evaluator, Outputs
from keras_pacbayes.models.any_model import digest_of
from keras_pacbayes.models.artefacts.base import Artefact
from keras_pacbayes.models.artefacts.function import UsersFunction
from keras_pacbayes.models.artefacts.stored import StoredPredictions
from keras_pacbayes.models.artefacts.tflite import TFLiteFile
from keras_pacbayes.predictors.fixed import Fixed


class External(Fixed):
    can_be_attacked = False
    network: Artefact

    @property
    def digest(self) -> str:
        return digest_of(self.network)

    def digests(self) -> dict[str, str]:
        return self.network.digests()

    def signature(self) -> list[float]:
        return []

    def evaluator(self, threat: Threat | None = None) -> Evaluator:
        return _DirectEvaluator(self.network)


class FilePredictor(External):
    name = TFLiteFile.kind
    subject = "the .tflite model's"
    description = "The .tflite file that has the recorded SHA-256."


class FunctionPredictor(External):
    name = UsersFunction.kind
    description = "The function that was given, as it was then."


class PredictionsPredictor(External):
    name = StoredPredictions.kind
    description = "The model that made the given predictions."


EXTERNAL: dict[str, type[External]] = {
    kind.name: kind for kind in (FilePredictor, FunctionPredictor, PredictionsPredictor)
}


class _DirectEvaluator(Evaluator):
    """There is nothing to compile or to draw."""

    def __init__(self, artefact: Artefact) -> None:
        self._artefact = artefact

    def __call__(
        self, rows: Batch, noise: np.random.Generator, values: Sequence[Tensor] = (), count: int = 1
    ) -> Outputs:
        return Outputs(self._artefact.outputs_for(rows.x), {})
