"""Keras's methods that run a model on data, for data in all the forms that this library reads."""

import inspect
from collections.abc import Callable
from typing import Any

from keras_pacbayes._backend import bases, keras_private
from keras_pacbayes.data.reading.forms import InputForm
from keras_pacbayes.network.feeding import for_keras
from keras_pacbayes.network.task_feeding import preprocess_arguments, preprocessed_batch


class FedModel(bases.Model):
    """Takes tables, lists and a Task's raw rows, where Keras would need tensors."""

    def input_form(self) -> InputForm:
        raise NotImplementedError

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self._fed(super().evaluate, x, *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return self._fed(super().predict, x, *args, **kwargs)

    def train_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        batch = preprocessed_batch(x, y, sample_weight, self.input_form())
        return super().train_on_batch(*batch, *args, **kwargs)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        batch = preprocessed_batch(x, y, sample_weight, self.input_form())
        return super().test_on_batch(*batch, *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        return super().predict_on_batch(preprocessed_batch(x, None, None, self.input_form())[0])

    def _fed(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(method).bind(*args, **kwargs)
        given, form = call.arguments, self.input_form()
        if not form.preprocessing:
            given["x"] = for_keras(given.get("x"), form)
        elif not keras_private.is_validating(given.get("kwargs", {})):
            preprocess_arguments(given, form)
        return method(*call.args, **call.kwargs)
