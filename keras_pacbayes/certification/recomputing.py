"""Working out a certificate's bound again from the numbers that it records."""

import math
from dataclasses import replace

import numpy as np

from keras_pacbayes.bounds import classical, localized, methods, predictors, sampling
from keras_pacbayes.bounds import recursive as split_kl
from keras_pacbayes.bounds.chernoff import clipped_tail
from keras_pacbayes.bounds.classical import Terms
from keras_pacbayes.certification import chernoff, draw, recursive
from keras_pacbayes.certification.certificate import Certificate

_TOLERANCE = 1e-8


class InconsistentError(ValueError):
    """The recorded numbers contradict each other."""


def check_arithmetic(certificate: Certificate) -> None:
    """Raises `InconsistentError` unless the bound follows from the recorded terms."""
    try:
        _check_ranges(certificate)
        scale = certificate.terms.get("loss_scale", 1.0)
        bound = scale * _bound(
            replace(certificate, empirical_risk=certificate.empirical_risk / scale)
        )
    except KeyError as error:
        raise InconsistentError(f"the entry {error} is missing") from None
    except InconsistentError:
        raise
    except (ValueError, ArithmeticError, TypeError):
        raise InconsistentError("a term is outside its range") from None
    _expect("bound", certificate.bound, bound)


def _check_ranges(c: Certificate) -> None:
    parts = list(c.delta_spent.values())
    if min(parts, default=0) <= 0 or not math.isclose(math.fsum(parts), c.delta, rel_tol=1e-9):
        raise InconsistentError("the parts of delta do not add up to delta")
    signed = ("log_ratio", "log_partition")
    if negative := [name for name, value in c.terms.items() if value < 0 and name not in signed]:
        raise InconsistentError(f"`{negative[0][:40]}` is negative")
    if "pac_bayes" in c.delta_spent and c.n < classical.MINIMUM_ROWS:
        raise InconsistentError("`n` is too small for a PAC-Bayes bound")


def _bound(c: Certificate) -> float:
    terms, spent = c.terms, c.delta_spent
    is_fixed = c.predictor in ("prior", "mean", "network")
    if is_fixed and c.method == "clopper-pearson":
        errors = round(c.empirical_risk * c.n)
        _expect("empirical_risk", c.empirical_risk, errors / c.n)
        return sampling.clopper_pearson(errors, c.n, spent["holdout"])
    if is_fixed and c.method == "holdout-kl":
        return sampling.chernoff_kl(c.empirical_risk, c.n, spent["holdout"])
    if c.method == chernoff.METHOD and c.predictor == ("draw" if c.kl is None else "gibbs"):
        return _chernoff_bound(c)
    if c.predictor == "draw" and c.method in draw.METHODS.values():
        known = (c.empirical_risk, terms["log_ratio"], c.n, spent["pac_bayes"], terms["log_priors"])
        return predictors.single_draw(*known, mixed=c.method == draw.METHODS["mixture"])
    if c.predictor == "gibbs" and c.method in recursive.METHODS.values():
        return _recursive_bound(c)
    if c.method not in methods.METHODS or c.predictor not in ("gibbs", "vote", "mean"):
        raise InconsistentError(
            f"the method {c.method[:40]!r} for the predictor {c.predictor[:40]!r} is not one that "
            "this version of keras-pacbayes issues"
        )
    gibbs = _gibbs_bound(c)
    if c.predictor == "gibbs":
        return gibbs
    _expect("gibbs_bound", terms["gibbs_bound"], gibbs)
    if c.predictor == "mean":
        rows = _count(terms["unlabelled_n"])
        upper = sampling.chernoff_kl(terms["disagreement"], rows, spent["disagreement"])
        _expect("disagreement_bound", terms["disagreement_bound"], upper)
        return predictors.mean_network(gibbs, upper)
    tandem = predictors.tandem(_pac_bayes_terms(c, terms["tandem_risk"], "tandem_"))
    _expect("tandem_bound", terms["tandem_bound"], tandem)
    return predictors.vote(gibbs, tandem, _count(terms["votes"]))


def _gibbs_bound(c: Certificate) -> float:
    terms = _pac_bayes_terms(c, c.empirical_risk, "")
    if c.method not in methods.LOCALIZED:
        return methods.gibbs_bound(c.method, terms, {})[0]
    point = localized.GridPoint(c.terms["lambda"], c.terms["tilt"], c.terms["log_partition"])
    cap = localized.localization_cap(_count(c.terms["prior_draws"]), c.delta_spent["partition"])
    on_grid = any(math.isclose(point.lam, t * c.n) for t in classical.TEMPERATURES)
    if not on_grid or point.tilt not in (0, *localized.TILTS) or point.tilt >= point.lam:
        raise InconsistentError("`lambda` and `tilt` are not a point of the grid")
    if point.log_partition < (-cap - _TOLERANCE if point.tilt else 0):
        raise InconsistentError("`log_partition` is lower than the prior's draws can prove")
    return methods.LOCALIZED[c.method](terms, point, localized.GRID_SIZE)


def _recursive_bound(c: Certificate) -> float:
    formula = methods.CLASSICAL[c.method.removeprefix("recursive-")]
    means = [c.empirical_risk, *(c.terms[f"{prefix}risk"] for prefix in recursive.PREFIXES[1:])]
    known = map(_pac_bayes_terms, [c] * len(means), means, recursive.PREFIXES)
    bounds, previous = split_kl.SplitBounds(*map(formula, known)), c.terms["previous_bound"]
    if "previous" not in c.delta_spent:
        raise InconsistentError("the earlier certificate's delta is not counted")
    _expect("direct_bound", c.terms["direct_bound"], bounds.loss)
    _expect("excess_bound", c.terms["excess_bound"], split_kl.through_previous(bounds, previous))
    return split_kl.recursive(bounds, previous)


def _chernoff_bound(c: Certificate) -> float:
    terms, spent = c.terms, c.delta_spent
    _count(terms.get("chernoff_events", 1))
    if "clip" in terms:
        clipped = _monte_carlo_bound(c, terms["clipped_risk"], "clipped_", spent["monte_carlo"])
        total = terms["clip"] * clipped + clipped_tail(terms["second_moment"], terms["clip"])
        _expect("risk_bound", terms["risk_bound"], total)
    elif c.kl is not None:
        _monte_carlo_bound(c, c.empirical_risk, "", spent["monte_carlo"])
    if "square_pac_bayes" in spent:
        if c.kl is not None:
            _monte_carlo_bound(c, terms["square_risk"], "square_", spent["square_monte_carlo"])
        moment = chernoff.second_moment_bound(terms, c.kl, c.n, spent)
        _expect("variance_proxy", terms["variance_proxy"], moment)
    bound = chernoff.bound_of(c.empirical_risk, terms, c.kl, c.n, spent)
    return bound if "unbounded" in terms else min(bound, 1.0)


def _pac_bayes_terms(c: Certificate, mean: float, prefix: str) -> Terms:
    risk_bound = _monte_carlo_bound(c, mean, prefix, c.delta_spent[f"{prefix}monte_carlo"])
    return Terms(risk_bound, c.kl, c.n, c.delta_spent[f"{prefix}pac_bayes"], c.terms["log_priors"])


def _monte_carlo_bound(c: Certificate, mean: float, prefix: str, delta: float) -> float:
    """The recorded one, after checking it as far as the record allows."""
    risk_bound, scale = c.terms[f"{prefix}risk_bound"], c.terms[f"{prefix}risk_scale"]
    draws = _count(c.terms[f"{prefix}draws"])
    if scale < 1 - _TOLERANCE:
        raise InconsistentError(f"`{prefix}risk_scale` is below 1")
    if c.terms[f"{prefix}draw_per_row"]:
        least = sampling.chernoff_kl(min(1, mean / scale), draws, delta)
        _expect(f"{prefix}risk_bound", risk_bound, min(1, scale * least))
        if c.attack:
            raise InconsistentError("an attack is recorded, but the draws were made without one")
    else:  # The draws' values are not recorded. Equal ones would give the lowest bound.
        least = sampling.fixed_bets(np.array([min(1, mean / scale)]), delta, copies=draws)
    if not min(1, scale * least) * (1 - _TOLERANCE) <= risk_bound <= 1:
        raise InconsistentError(f"`{prefix}risk_bound` is lower than its draws can prove")
    return risk_bound


def _count(value: float) -> int:
    if value < 1 or value != int(value):
        raise ValueError(value)
    return int(value)


def _expect(name: str, recorded: float, computed: float) -> None:
    if not math.isclose(recorded, computed, rel_tol=_TOLERANCE, abs_tol=1e-14):
        raise InconsistentError(f"`{name}` is {recorded:.8g}, but the terms give {computed:.8g}")
