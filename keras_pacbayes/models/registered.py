"""Importing this lets Keras store and load the losses and cumulants, which do not import it."""

import keras

from keras_pacbayes import losses
from keras_pacbayes.losses import cumulants

for kind in (*(getattr(losses, name) for name in losses.__all__), *cumulants.ASSUMPTIONS):
    keras.saving.register_keras_serializable("keras_pacbayes")(kind)
