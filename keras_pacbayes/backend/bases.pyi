# Keras has no types, and mypy lets a subclass of an untyped class have any attribute. These list
# what we inherit and use.

from typing import Any

class Layer:
    name: str
    built: bool
    trainable: bool
    weights: list[Any]
    variables: list[Any]
    @property
    def trainable_variables(self) -> list[Any]: ...
    def __init__(self, **options: Any) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def load_own_variables(self, store: Any) -> None: ...
    def add_weight(self, *args: Any, **kwargs: Any) -> Any: ...

class Model(Layer):
    compile: Any
    compute_loss: Any
    evaluate: Any
    export: Any
    fit: Any
    load_weights: Any
    loss: Any
    losses: list[Any]
    optimizer: Any
    predict: Any
    predict_on_batch: Any
    save: Any
    get_weights: Any
    set_weights: Any
    test_on_batch: Any
    test_step: Any
    train_on_batch: Any

class Loss:
    name: str
    __call__: Any
    def __init__(self, **options: Any) -> None: ...

class Callback:
    model: Any
    params: dict[str, Any]
