"""Train a Keras model on a PAC-Bayes bound, and certify its error on new data."""

import pkgutil
from typing import TYPE_CHECKING

import wrapt

from keras_pacbayes import _lazy
from keras_pacbayes._version import __version__

# In a checkout, `callbacks` is mapped into this package from a folder beside it.
__path__ = pkgutil.extend_path(__path__, __name__)

wrapt.register_post_import_hook(_lazy.add_stand_ins, "keras")

if TYPE_CHECKING:
    from keras_pacbayes import callbacks as callbacks
    from keras_pacbayes import chernoff, diagnostics, layers, losses, theory
    from keras_pacbayes.backend.attack import PGD
    from keras_pacbayes.certificates.certificate import Certificate
    from keras_pacbayes.certificates.metrics.result import CertifiedMetrics
    from keras_pacbayes.certificates.plans import LabelPlan
    from keras_pacbayes.data.splitting import split
    from keras_pacbayes.errors import CertificationError
    from keras_pacbayes.guarantees.applying import PredictionSets, ThresholdRule
    from keras_pacbayes.guarantees.choosing import choose_model
    from keras_pacbayes.guarantees.decisions import choose_threshold, prediction_sets
    from keras_pacbayes.guarantees.holdout import holdout_bound
    from keras_pacbayes.guarantees.labelling import plan_labels
    from keras_pacbayes.guarantees.metrics import certify_metrics
    from keras_pacbayes.guarantees.planning import rows_needed
    from keras_pacbayes.guarantees.report import write_report
    from keras_pacbayes.guarantees.transferring import transfer
    from keras_pacbayes.guarantees.verifying import verify
    from keras_pacbayes.models.certifying import audit, certify, certify_per_class
    from keras_pacbayes.models.classifier import SelectiveClassifier
    from keras_pacbayes.models.converting import make_stochastic, next_stage
    from keras_pacbayes.models.exporting import export
    from keras_pacbayes.models.lora import add_lora, load_adapters, save_adapters
    from keras_pacbayes.models.monitor import DriftMonitor
    from keras_pacbayes.models.predictive import predict_distribution, sample_predictions
    from keras_pacbayes.training.estimates import Estimate, estimate
    from keras_pacbayes.training.one_call import fit_and_certify
    from keras_pacbayes.training.pac_bayes_loss import PacBayesLoss
else:
    __getattr__, __dir__ = _lazy.exports(__name__)

__all__ = [
    "PGD",
    "Certificate",
    "CertificationError",
    "CertifiedMetrics",
    "DriftMonitor",
    "Estimate",
    "LabelPlan",
    "PacBayesLoss",
    "PredictionSets",
    "SelectiveClassifier",
    "ThresholdRule",
    "__version__",
    "add_lora",
    "audit",
    "certify",
    "certify_metrics",
    "certify_per_class",
    "chernoff",
    "choose_model",
    "choose_threshold",
    "diagnostics",
    "estimate",
    "export",
    "fit_and_certify",
    "holdout_bound",
    "layers",
    "load_adapters",
    "losses",
    "make_stochastic",
    "next_stage",
    "plan_labels",
    "predict_distribution",
    "prediction_sets",
    "rows_needed",
    "sample_predictions",
    "save_adapters",
    "split",
    "theory",
    "transfer",
    "verify",
    "write_report",
]
