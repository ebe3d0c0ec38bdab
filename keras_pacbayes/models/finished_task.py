"""A keras-hub Task with clipped or floored outputs. Import it only where there is a Task."""

from collections.abc import Sequence
from typing import Any

import keras
import keras_hub

from keras_pacbayes.backend.keras_private import Untracked, built_layer
from keras_pacbayes.losses.model_loss import ScoredOutput
from keras_pacbayes.losses.resolving import config_of, recorded_part
from keras_pacbayes.models.plain import finish


@keras.saving.register_keras_serializable("keras_pacbayes")
class FinishedTask(keras_hub.models.Task):
    """keras-hub rebuilds its own Tasks from their backbones, and would drop that last step.

    Attributes:
        task: the ordinary Task inside it.
    """

    def __init__(self, task: keras.Model, parts: Sequence[ScoredOutput], name: str) -> None:
        self._inside = Untracked([task])  # The graph holds it already.
        outputs = finish(task(task.input), parts)
        super().__init__(inputs=task.input, outputs=outputs, name=name, compile=False)
        self._scored = [(part.position, config_of(part)) for part in parts]

    @property
    def task(self) -> keras.Model:
        return self._inside.items[0]

    @property
    def preprocessor(self) -> keras.Layer:
        return self.task.preprocessor

    def preprocess_samples(self, *args: Any, **kwargs: Any) -> Any:
        return self.task.preprocess_samples(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """That of the Task inside. A floor leaves the order of the likeliest tokens as it is."""
        return self.task.generate(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        scored = [[position, dict(entry)] for position, entry in self._scored]
        task = keras.saving.serialize_keras_object(self.task)
        return {"name": self.name, "task": task, "scored": scored}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "FinishedTask":
        task = built_layer(config["task"])
        return cls(task, [recorded_part(*each) for each in config["scored"]], config["name"])
