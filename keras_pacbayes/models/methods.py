"""How each PAC-Bayes theorem's numbers are measured."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend import backend
from keras_pacbayes.backend.attack import squared_gradient_norms
from keras_pacbayes.backend.tensors import as_array, to_tensors
from keras_pacbayes.bounds import cramer, localized, pac_bayes
from keras_pacbayes.bounds.budget import Shares
from keras_pacbayes.bounds.classical import Terms, pac_bayes_kl
from keras_pacbayes.bounds.theorem import Measurement, Theorem, worst
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.evidence import (
    DECLARED_TAILS,
    DRAW,
    GIBBS,
    MEAN,
    VOTE,
    carried_over,
    claim_digest,
    loss_scale,
)
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees.auditing import Audit
from keras_pacbayes.guarantees.issuing import Finding
from keras_pacbayes.guarantees.predictor import Meter, Predictor
from keras_pacbayes.losses import cumulants
from keras_pacbayes.losses.cumulants import Cumulant, Observed, Weights
from keras_pacbayes.losses.resolving import NO_CLASS, DecisionRule, share_per_row
from keras_pacbayes.models.meters import KerasMeter, highest
from keras_pacbayes.models.predictors import OneDraw

# A declared second moment is refused if the rows show this many times more.
_CONTRADICTION = 3

_FRESH_ROWS = (
    "The unlabelled rows are independent, come from the same distribution, and had no part in "
    "training, tuning or choosing the model."
)
_PREVIOUS_HOLDS = (
    "The assumptions of the earlier certificate hold too, and its rows come from the same "
    "distribution as these."
)


def for_gibbs(theorem: Theorem, meter: KerasMeter, shares: Shares) -> Finding:
    draws, (kl, price) = meter.monte_carlo(), meter.predictor.complexity()

    def kl_bound(risk: float) -> float:
        return pac_bayes_kl(Terms(risk, kl, meter.rows.n, shares["pac_bayes"], price["log_priors"]))

    draws.shorten(kl_bound, shares["monte_carlo"])
    readings = []
    for risk in draws.risks("Certifying"):
        terms = risk.record(risk.upper_bound(shares["monte_carlo"])) | draws.terms() | price
        readings.append(Measurement(risk.mean, kl, meter.rows.n, terms, shares))
    if isinstance(theorem, pac_bayes.LocalizedBound):
        readings = _localized(theorem, meter, readings)
    return Finding(meter.predictor, worst(theorem, readings))


def _localized(
    theorem: pac_bayes.LocalizedBound, meter: KerasMeter, readings: list[Measurement]
) -> list[Measurement]:
    wanted, found = localized.affordable_prior_draws(meter.predictor.model.stochastic_size()), []
    # The draws bound Z only if all of a group's rows share them.
    draws = meter.monte_carlo(prior_noise=1.0, whole_weights=True, groups=wanted)
    for each, risk in zip(readings, draws.risks("Localizing"), strict=True):
        logs = localized.log_partition_bounds(risk.scale * risk.values, each.shares["partition"])
        _, point = localized.best_on_grid(theorem.form, each.pac_bayes_terms(), logs)
        terms = {
            "prior_draws": len(risk.values),
            **dict(zip(pac_bayes.GRID_POINT, point, strict=True)),
        }
        found.append(_with_terms(each, terms))
    return found


def for_a_draw(meter: Meter, shares: Shares) -> Finding:
    draw = meter.covered(DRAW)
    _, terms = draw.complexity()
    return Finding(draw, Measurement(max(meter.risks(draw)), None, meter.rows.n, terms, shares))


def for_a_vote(
    theorem: pac_bayes.VoteBound, votes: int, meter: KerasMeter, shares: Shares
) -> Finding:
    gibbs, draws = for_gibbs(theorem.gibbs, meter, shares).numbers, meter.monte_carlo()

    def both_err(batch: Batch, noise: np.random.Generator) -> np.ndarray:
        # For pixels or tokens, the smaller error rate is at least the share at which both err.
        return np.minimum(draws.losses(batch, noise), draws.losses(batch, noise))

    readings = draws.measure("Certifying pairs of draws", both_err)[0]
    upper, pairs = highest(readings, shares["tandem_monte_carlo"])
    terms = {"votes": votes, "tandem_risk": pairs.mean, **pairs.record(upper, "tandem_")}
    return Finding(meter.covered(VOTE), _with_terms(gibbs, terms))


def for_the_mean(
    theorem: pac_bayes.MeanBound, fresh: Audit, meter: KerasMeter, shares: Shares
) -> Finding:
    """`fresh` has the unlabelled rows."""
    gibbs, mean = for_gibbs(theorem.gibbs, meter, shares).numbers, meter.covered(MEAN)
    once = replace(meter, rows=fresh.rows, effort=meter.effort._replace(passes=1))
    terms = {"disagreement": _disagreement(once, mean), "unlabelled_n": fresh.rows.n}
    digests = {"unlabelled": fresh.rows.census.digest}
    return Finding(mean, _with_terms(gibbs, terms), digests, [_FRESH_ROWS], fresh.scope.provisos)


def _disagreement(meter: KerasMeter, mean: Predictor) -> float:
    """Each row meets a draw of its own, so that the rows stay independent."""
    rule = DecisionRule.of(meter.loss, '`predictor="mean"`')
    draws = meter.monte_carlo(groups=meter.rows.census.rows, needs_inputs=True)
    evaluator, values = meter.evaluator(mean)

    def differs(batch: Batch, noise: np.random.Generator) -> np.ndarray:
        size = meter.usage.independent_batch_size(batch.size)
        fixed = rule.read(*evaluator.in_batches(batch, size, noise, values()))
        drawn = rule.read(*draws.outputs(batch, noise))
        differ = (fixed.classes != drawn.classes) | (fixed.classes == NO_CLASS)
        other_mask = (fixed.unmasked != drawn.unmasked).reshape(batch.size, -1).any(axis=1)
        return np.where(other_mask, 1.0, share_per_row(differ, fixed.unmasked))

    readings = draws.measure("Comparing the mean with draws", differs)[0]
    return max(reading.mean for reading in readings)


def after_previous(previous: Certificate, meter: KerasMeter, shares: Shares) -> Finding:
    draws, (kl, price) = meter.monte_carlo(), meter.predictor.complexity()
    earlier = meter.monte_carlo(prior_noise=1.0 if previous.predictor == GIBBS.name else 0.0)

    def split_losses(batch: Batch, noise: np.random.Generator) -> np.ndarray:
        new, old = draws.losses(batch, noise), earlier.losses(batch, noise)
        return np.stack([new, np.maximum(new - old, 0), 1 - np.maximum(old - new, 0)])

    terms = {**draws.terms(), **price, "previous_bound": previous.bound / loss_scale(previous)}
    measured = draws.measure("Certifying", split_losses)
    for prefix, readings in zip(pac_bayes.SPLIT_LOSSES, measured, strict=True):
        upper, sample = highest(readings, shares[f"{prefix}monte_carlo"])
        terms |= {f"{prefix}risk": sample.mean, **sample.record(upper, prefix)}
    return Finding(
        meter.predictor,
        Measurement(terms.pop("risk"), kl, meter.rows.n, terms, shares),
        digests={"previous": claim_digest(previous)},
        assumptions=[_PREVIOUS_HOLDS],
        provisos=carried_over(previous.provisos, "the prior network", "the earlier rows"),
    )


def with_a_cumulant(
    theorem: pac_bayes.CumulantBound, cumulant: Cumulant | None, meter: KerasMeter, shares: Shares
) -> Finding:
    loss, covered = meter.loss, meter.covered(GIBBS if theorem.is_gibbs else DRAW)
    declared = cumulant.value if isinstance(cumulant, cumulants.SecondMoment) else None
    claims = [f"{cumulant.claim()} The user declares this."] if cumulant else []
    if cumulant and theorem.is_gibbs and not loss.is_bounded and declared is None:
        declared = cumulant.second_moment
        claims.append(
            "Over posterior draws and these rows, the mean of the squared loss is at most "
            f"{declared:g}. The user declares this."
        )
    if theorem.is_gibbs:
        terms = _gibbs_moments(meter, shares, None if loss.is_bounded else declared)
    else:
        losses = meter.row_losses(covered)
        risk, square = (max(meter.mean_losses(each)) for each in (losses, losses * losses))
        terms = {"risk": risk, "square_risk": square}
    if declared and (seen := terms["square_risk"] * loss.unit**2) > _CONTRADICTION * declared:
        raise CertificationError(
            f"The second moment was declared to be at most {declared:g}, but on these rows it "
            f"is {seen:.3g}. Declare a true one, from knowledge other than these rows."
        )
    if "clip" in terms:  # The proof needs a level that does not depend on the rows.
        claims.append(
            "The second moment and `passes`, which set where the loss is clipped, were fixed "
            "without these rows or the trained posterior. The user declares this."
        )
    kl, price = covered.complexity()
    terms |= price
    found = Measurement(terms.pop("risk"), kl, meter.rows.n, terms, shares, loss.is_bounded)
    if cumulant is None:
        return Finding(covered, found)

    terms["chernoff_events"] = cumulant.events
    gradient = partial(_gradient_bound, meter, covered, cumulant, shares)
    observed = Observed(partial(_weights, meter, covered), gradient, theorem.complexity(found), np)
    terms.update(_declared_terms(cumulant, observed, loss.unit))
    proviso = DECLARED_TAILS
    if meter.rows.unit == "group":
        proviso += " for a group's mean loss"
        claims.append(
            "What the user declares is of a group's mean loss, with all groups counting "
            "equally. A constant that holds for a random row need not hold for a random group."
        )
    return Finding(covered, found, assumptions=claims, provisos=[proviso])


def _gibbs_moments(
    meter: KerasMeter, shares: Shares, second_moment: float | None
) -> dict[str, float]:
    """The loss's two moments and their bounds. An unbounded one has a declared `second_moment`."""
    draws, delta, level = meter.monte_carlo(), shares["monte_carlo"], 1.0
    if second_moment:
        count = draws.passes * meter.rows.census.rows // draws.rows_per_draw
        level = cramer.clip_level(second_moment, count, delta)

    def score(batch: Batch, noise: np.random.Generator) -> np.ndarray:
        values = draws.losses(batch, noise)
        return np.stack([np.minimum(values / level, 1), values, values * values])

    clipped, raw, squares = draws.measure("Certifying", score)
    upper, sample = highest(clipped, delta)
    terms = {"square_risk": max(each.raw_mean for each in squares), **draws.terms()}
    if second_moment:
        terms |= {"risk": raw[clipped.index(sample)].raw_mean, "clipped_risk": sample.mean}
        terms |= {"clip": level, "second_moment": second_moment}
        return terms | sample.record(upper, "clipped_")
    if "square_monte_carlo" in shares:
        square_bound, square = highest(squares, shares["square_monte_carlo"])
        terms |= {"square_risk": square.mean, **square.record(square_bound, "square_")}
    return {"risk": sample.mean, **terms, **sample.record(upper)}


def _weights(meter: KerasMeter, covered: Predictor) -> Weights:
    if isinstance(covered, OneDraw):
        flat = np.concatenate([value.ravel() for value in covered.exact.values], dtype="f8")
        return Weights(flat, np.zeros_like(flat))
    pairs = [each.mean_and_variance(np) for each in meter.predictor.model.distributions]
    return Weights(*map(np.concatenate, zip(*pairs, strict=True)))


def _gradient_bound(
    meter: KerasMeter, covered: Predictor, cumulant: Cumulant, shares: Shares
) -> float:
    """On the mean squared gradient norm, in the loss's own units."""
    meter, loss = replace(meter, threat=None), meter.loss
    if not loss.is_smooth():
        raise CertificationError(
            f"The loss {loss.name!r} has no gradient, and so no log-Sobolev inequality."
        )
    if covered.kind is DRAW:
        (evaluator, values), groups = meter.evaluator(covered), 1
    else:
        draws = meter.monte_carlo(whole_weights=True, needs_inputs=True)
        evaluator, values, groups = draws.evaluator, list, draws.groups_per_batch

    def traced(x: Tensor, y: Nest, given: list[Tensor], key: Tensor) -> Tensor:
        return squared_gradient_norms(
            lambda moved: loss.rows(y, *evaluator.forward(moved, given, key)).values, x, axes=2
        )

    compiled = backend.compiled(traced, evaluator.variables)

    def norms(batch: Batch, noise: np.random.Generator) -> np.ndarray:
        x, y = to_tensors((batch.grouped(groups), batch.y))
        found = as_array(compiled(x, y, values(), backend.new_key(noise)), np.float64)
        return np.where(np.isnan(found), np.inf, found) * loss.unit**2

    if covered.kind is DRAW:
        return float(np.max(meter.rows.shares @ meter.row_values(norms)))
    largest = getattr(cumulant, "largest", math.inf)

    def shares_of_largest(batch: Batch, noise: np.random.Generator) -> np.ndarray:
        if (found := norms(batch, noise)).max() > largest:
            raise CertificationError(
                f"The squared gradient norm was declared to be at most {largest:g}, but it "
                f'reached {found.max():.3g}. Raise `largest`, or use `predictor="draw"`.'
            )
        return found / largest

    readings = draws.measure("Measuring gradients", shares_of_largest)[0]
    return largest * highest(readings, shares["gradient_monte_carlo"])[0]


def _declared_terms(cumulant: Cumulant, observed: Observed, unit: float) -> dict[str, float]:
    if isinstance(cumulant, cumulants.Quadratic):
        variance = _checked(cumulant.variance_proxy(observed))
        if not math.isfinite(variance):
            raise CertificationError("The cumulant's variance is infinite, so it bounds nothing.")
        return {"variance_proxy": variance / unit**2, "sub_gamma_scale": cumulant.tail / unit}
    assert isinstance(cumulant, cumulants.Custom)
    weights = observed.weights()

    def psi(lam: float) -> float:
        return _checked(cumulant.expected_psi(weights, lam))

    gap, lam = cramer.inverse_cramer(psi, observed.budget, cumulant.limit or math.inf)
    if gap >= 1e300:
        raise CertificationError("`expected_psi` is infinite for every lambda tried.")
    return {"psi": psi(lam), "psi_lambda": lam * unit}


def _checked(value: Any) -> float:
    number = float(as_array(value).item())
    if number < -1e-4:  # Anything less is rounding in a function written for float32.
        raise ValueError(
            f"The cumulant's function gave {number:g}, but a bound on a cumulant is never negative."
        )
    return math.inf if math.isnan(number) else max(number, 0.0)


def _with_terms(found: Measurement, terms: Mapping[str, float]) -> Measurement:
    return replace(found, terms={**found.terms, **terms})
