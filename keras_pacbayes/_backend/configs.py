"""Rebuilding a stored layer on any supported Keras, whichever wrote it."""

from typing import Any

import keras

from keras_pacbayes._backend import keras_private

# Keras 3.15 writes these, and 3.12 rejects them even at their defaults.
_LATER_OPTIONS = {
    "input_axes": None,
    "oov_method": "floormod",
    "output_axes": None,
    "quantization_config": None,
    "renorm": False,
    "renorm_clipping": None,
    "renorm_momentum": 0.99,
    "salt": None,
    "sliding_window": None,
    "use_gate": False,
}


def built_layer(config: dict[str, Any], custom_objects: Any = None) -> Any:
    """For a `from_config` that wraps the layer's weights."""
    with keras_private.building_at_once():
        return keras.saving.deserialize_keras_object(_portable(config), custom_objects)


def _portable(config: Any, is_of_keras: bool = False) -> Any:
    if isinstance(config, list):
        return [_portable(each) for each in config]
    if not isinstance(config, dict):
        return config
    describes_keras = str(config.get("module")).startswith("keras.")
    return {
        name: _portable(value, describes_keras and name == "config")
        for name, value in config.items()
        if not (is_of_keras and name in _LATER_OPTIONS and value == _LATER_OPTIONS[name])
    }
