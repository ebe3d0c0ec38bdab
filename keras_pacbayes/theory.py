"""The localized-priors paper's remaining results. All are estimates or diagnostics."""

from keras_pacbayes.training.estimates import (
    log_partition_estimate,
    ntk_diagnostics,
    wide_network_estimate,
)

__all__ = ["log_partition_estimate", "ntk_diagnostics", "wide_network_estimate"]
