"""The localized-priors paper's remaining results. All are estimates or diagnostics."""

from keras_pacbayes.theory.partition import log_partition_estimate
from keras_pacbayes.theory.wide import ntk_diagnostics, wide_network_estimate

__all__ = ["log_partition_estimate", "ntk_diagnostics", "wide_network_estimate"]
