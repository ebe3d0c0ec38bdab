"""The table of weight families."""

from keras_pacbayes.weights.families.base import Family
from keras_pacbayes.weights.families.laplace import Laplace
from keras_pacbayes.weights.families.normal import Normal

FAMILIES: dict[str, Family] = {
    "normal": Normal(),
    "laplace": Laplace(),
}
