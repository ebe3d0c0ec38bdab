"""Lets `load_model` find our classes, although `import keras_pacbayes` imports none of them.

Keras looks a stored class up by its registered name, and will not import it. So once Keras is
imported, each name gets a stand-in, which the class replaces when it is imported. Importing the
classes at that moment instead would go in a circle if one of them, or TensorFlow, imported Keras.
"""

from types import ModuleType
from typing import Any

# Losses and cumulants need no stand-in, since they are stored only inside these.
NAMES = (
    *("Stochastic", "Dense", "Conv1D", "Conv2D", "Conv3D"),
    *("StochasticModel", "Companion", "Adapted", "FinishedTask", "PacBayesLoss"),
)


class _StandIn:
    def __init__(self, name: str, registered: dict[str, Any]) -> None:
        self._name, self._registered = name, registered

    def from_config(self, config: dict[str, Any]) -> Any:
        import_classes()
        return self._registered[self._name].from_config(config)


def add_stand_ins(keras: ModuleType) -> None:
    registered = keras.saving.get_custom_objects()
    for name in (f"keras_pacbayes>{each}" for each in NAMES):
        registered.setdefault(name, _StandIn(name, registered))


def import_classes() -> None:
    """Between them, these import every module that registers a class."""
    from keras_pacbayes import layers  # noqa: F401
    from keras_pacbayes.conversion.converting import make_stochastic  # noqa: F401
    from keras_pacbayes.training.pac_bayes_loss import PacBayesLoss  # noqa: F401
