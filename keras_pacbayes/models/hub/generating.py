"""Text from the posterior mean of a language model."""

from typing import Any

import keras

from keras_pacbayes.network import tasks
from keras_pacbayes.network.adapting.adapted import merged_into_base
from keras_pacbayes.network.copying import assign_to_copy, faithful_copy
from keras_pacbayes.network.reference import Assignments


class TextGenerator:
    """A Task's `generate` reads its variables directly, so the mean goes into a copy of it.

    The copy is kept, because making and tracing it takes far longer than a text.
    """

    def __init__(self) -> None:
        self._copy: Any = None

    def task_with(self, network: keras.Model, means: Assignments) -> Any:
        if not tasks.is_language_model(network):
            raise ValueError(
                f"Only a keras-hub `CausalLM` can generate, and {network.name!r} is none. Use "
                "`predict`."
            )
        task, weights = merged_into_base(network, means)
        if self._copy is None:
            self._copy = faithful_copy(task, None)
        assign_to_copy(task, self._copy, weights)
        self._copy.preprocessor = task.preprocessor
        if getattr(task, "sampler", self._copy.sampler) is not self._copy.sampler:
            self._copy.compile(sampler=task.sampler)
        return self._copy
