"""The methods that `certify` offers for the Gibbs risk, and how each spends delta."""

from collections.abc import Mapping

from keras_pacbayes.bounds import classical, localized
from keras_pacbayes.bounds.classical import Terms

CLASSICAL = {
    "kl": classical.pac_bayes_kl,
    "mixture": classical.mixture,
    "catoni": classical.catoni,
    "mcallester": classical.mcallester,
}
LOCALIZED = {"localized": localized.phi_form, "localized-bernstein": localized.bernstein_form}
METHODS = (*CLASSICAL, *LOCALIZED)

_MONTE_CARLO_SHARE = 0.2


def split_delta(method: str, delta: float) -> dict[str, float]:
    sampling = {"monte_carlo": _MONTE_CARLO_SHARE * delta}
    if method in LOCALIZED:
        sampling["partition"] = localized.PARTITION_SHARE * delta
    return {"pac_bayes": delta - sum(sampling.values()), **sampling}


def gibbs_bound(
    method: str, terms: Terms, log_partitions: Mapping[float, float]
) -> tuple[float, dict[str, float]]:
    """The bound, and for a localized method the grid point that gave it."""
    if method in CLASSICAL:
        return CLASSICAL[method](terms), {}
    bound, point = localized.best_on_grid(LOCALIZED[method], terms, log_partitions)
    return bound, {"lambda": point.lam, "tilt": point.tilt, "log_partition": point.log_partition}
