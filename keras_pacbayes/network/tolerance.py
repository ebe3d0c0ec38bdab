"""How far two runs of one network may differ through rounding alone."""

import keras

from keras_pacbayes.guarantees.probing import FLOAT32_TOLERANCE, HALF_TOLERANCE
from keras_pacbayes.network import graph


def rounding_tolerance(network: keras.Layer) -> float:
    return FLOAT32_TOLERANCE if graph.runs_in_float32(network) else HALF_TOLERANCE
