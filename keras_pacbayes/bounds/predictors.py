"""Bounds for predictors other than the Gibbs one, and for abstaining. See docs/bounds.md."""

import math
from dataclasses import replace

from keras_pacbayes.bounds import classical
from keras_pacbayes.bounds.classical import Terms
from keras_pacbayes.bounds.inversion import round_up


def single_draw(terms: Terms) -> float:
    """PAC-Bayes-kl for one draw. `terms.kl` is its log posterior - log prior, of either sign."""
    return classical.pac_bayes_kl(replace(terms, kl=max(terms.kl, -terms.entry_cost)))


def tandem(terms: Terms) -> float:
    """Bounds the chance that two independent draws both err. `terms.kl` is that of one draw."""
    return classical.pac_bayes_kl(replace(terms, kl=2 * terms.kl))


def vote(gibbs_bound: float, tandem_bound: float, votes: int) -> float:
    """A vote errs only if half of its draws do: Markov's inequality on that share or its square."""
    second_moment = (1 - 1 / votes) * tandem_bound + gibbs_bound / votes
    return round_up(min(2 * gibbs_bound, 4 * second_moment))


def mean_network(gibbs_bound: float, disagreement_bound: float) -> float:
    """A fixed network errs only where a draw errs or differs from it."""
    return round_up(gibbs_bound + disagreement_bound)


def transferred(bound: float, distance_bound: float, power: int = 1) -> float:
    """The triangle inequality between two predictors. For squared errors it is on their roots."""
    return round_up(math.fsum(each ** (1 / power) for each in (bound, distance_bound)) ** power)


def markov_threshold(gibbs_bound: float, rejection_rate: float) -> float:
    """Eq. 4: the estimated risk exceeds this for at most `rejection_rate` of the inputs."""
    return round_up(gibbs_bound / rejection_rate)


def selective_error(gibbs_bound: float, threshold: float) -> float:
    """The error among inputs with an estimated risk up to `threshold`, if that is >= the bound."""
    return round_up(gibbs_bound / max(1 - threshold, 0.5))
