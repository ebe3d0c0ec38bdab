"""Theorems for a posterior that may have trained on the rows."""

import math

from keras_pacbayes.bounds import classical, cramer, derived, localized, sampling
from keras_pacbayes.bounds.budget import Shares, divided
from keras_pacbayes.bounds.classical import FORMULAS, Formula, Terms, split_delta
from keras_pacbayes.bounds.theorem import Bound, InconsistentError, Measurement, Theorem, Wording

GRID_POINT = ("lambda", "tilt", "log_partition")
SPLIT_LOSSES = ("", "worse_", "not_better_")
"""The prefixes of a recursive bound's terms, in the order that `derived.recursive` takes."""

_DISAGREEMENT_SHARE = 0.4


class GibbsBound(Theorem):
    """Monte Carlo bounds the empirical risk, and one of `FORMULAS` carries that to new data."""

    def __init__(self, name: str) -> None:
        self.name, self.wording = name, Wording(FORMULAS[name].title)

    def shares(self, delta: float) -> Shares:
        return split_delta(delta)

    def bound(self, found: Measurement) -> Bound:
        return Bound(FORMULAS[self.name].bound(found.pac_bayes_terms()))

    def check(self, found: Measurement) -> None:
        found.check_monte_carlo()


class LocalizedBound(Theorem):
    """It also bounds log Z from draws of the prior."""

    def __init__(self, name: str, title: str, form: localized.Form) -> None:
        self.name, self.form = name, form
        terms = {
            "lambda": "Lambda",
            "tilt": "Xi times lambda",
            "log_partition": "Upper bound on log Z",
            "prior_draws": "Prior draws for log Z",
        }
        self.wording = Wording(title, terms, {"partition": "The bound on log Z"})

    def shares(self, delta: float) -> Shares:
        return split_delta(delta, partition=localized.PARTITION_SHARE)

    def bound(self, found: Measurement) -> Bound:
        return Bound(self.form(found.pac_bayes_terms(), _point(found), localized.GRID_SIZE))

    def check(self, found: Measurement) -> None:
        found.check_monte_carlo()
        lam, tilt, log_partition = _point(found)
        on_grid = any(math.isclose(lam, t * found.n) for t in classical.TEMPERATURES)
        if not on_grid or tilt not in (0, *localized.TILTS) or tilt >= lam:
            raise InconsistentError("`lambda` and `tilt` are not a point of the grid")
        cap = localized.localization_cap(found.count("prior_draws"), found.shares["partition"])
        if log_partition < (-cap - classical.TOLERANCE if tilt else 0):
            raise InconsistentError("`log_partition` is lower than the prior's draws can prove")


def _point(found: Measurement) -> localized.GridPoint:
    return localized.GridPoint(*(found.terms[name] for name in GRID_POINT))


class DrawBound(Theorem):
    """One draw's own log ratio takes the KL's place, and its risk needs no Monte Carlo step.

    `formula` must be proved for a single draw, whose log ratio can be negative.
    """

    def __init__(self, name: str, formula: Formula) -> None:
        self.name, self.wording, self._formula = name, Wording(formula.title), formula.bound

    def shares(self, delta: float) -> Shares:
        return {"pac_bayes": delta}

    def bound(self, found: Measurement) -> Bound:
        return Bound(self._formula(found.draw_terms(found.risk)))


def _after_gibbs(gibbs: Theorem, terms: dict[str, str], shares: dict[str, str]) -> Wording:
    title, own_terms, own_shares, *_ = gibbs.wording
    terms = {**own_terms, "gibbs_bound": "Bound for a new draw", **terms}
    return Wording(title, terms, {**own_shares, **shares}, "Measured for new draws")


class MeanBound(Theorem):
    """The Gibbs bound, plus a bound on how often the posterior mean differs from a draw."""

    def __init__(self, gibbs: Theorem) -> None:
        self.name, self.gibbs = gibbs.name, gibbs
        terms = {
            "unlabelled_n": "Unlabelled examples or groups",
            "disagreement_bound": "Bound on disagreement with a draw",
        }
        wording = _after_gibbs(gibbs, terms, {"disagreement": "The bound on disagreement"})
        unverified = "The unlabelled rows, and the disagreement measured on them."
        self.wording = wording._replace(unverified=unverified)

    def shares(self, delta: float) -> Shares:
        share = _DISAGREEMENT_SHARE * delta
        return self.gibbs.shares(delta - share) | {"disagreement": share}

    def bound(self, found: Measurement) -> Bound:
        gibbs, rows = self.gibbs.bound(found).value, found.count("unlabelled_n")
        measured, delta = found.terms["disagreement"], found.shares["disagreement"]
        upper = sampling.chernoff_kl(measured, rows, delta)
        steps = {"gibbs_bound": gibbs, "disagreement_bound": upper}
        # A fixed network errs only where a draw errs or differs from it.
        return Bound(classical.round_up(gibbs + upper), steps)

    def check(self, found: Measurement) -> None:
        self.gibbs.check(found)


class VoteBound(Theorem):
    """The better of twice the Gibbs bound and the tandem bound, each at half of delta."""

    def __init__(self, gibbs: Theorem) -> None:
        self.name, self.gibbs = gibbs.name, gibbs
        terms = {
            "votes": "Draws per vote, at least",
            "tandem_bound": "Bound on two draws both erring",
        }
        shares = {
            "tandem_pac_bayes": "The inequality for pairs of draws",
            "tandem_monte_carlo": "The Monte Carlo step for pairs",
        }
        self.wording = _after_gibbs(gibbs, terms, shares)

    def shares(self, delta: float) -> Shares:
        tandem = {f"tandem_{name}": part for name, part in split_delta(delta / 2).items()}
        return self.gibbs.shares(delta / 2) | tandem

    def bound(self, found: Measurement) -> Bound:
        gibbs = self.gibbs.bound(found).value
        tandem = derived.tandem(found.pac_bayes_terms("tandem_"))
        value = derived.vote(gibbs, tandem, found.count("votes"))
        return Bound(value, {"gibbs_bound": gibbs, "tandem_bound": tandem})

    def check(self, found: Measurement) -> None:
        self.gibbs.check(found)
        found.check_monte_carlo("tandem_")


class RecursiveBound(Theorem):
    """An earlier certificate, plus a bound on the change in loss since its predictor."""

    def __init__(self, formula: str, title: str) -> None:
        self.name, self._formula = f"recursive-{formula}", FORMULAS[formula].bound
        self.wording = Wording(
            title,
            terms={
                "previous_bound": "The earlier certificate",
                "excess_bound": "That, with the excess loss",
                "direct_bound": "From these rows alone",
            },
            shares={
                "previous": "The earlier certificate",
                "worse_pac_bayes": "The inequality for added loss",
                "worse_monte_carlo": "The Monte Carlo step for it",
                "not_better_pac_bayes": "The inequality for saved loss",
                "not_better_monte_carlo": "The Monte Carlo step for that",
            },
            unverified="The earlier certificate, whose bound and delta are recorded.",
        )

    def shares(self, delta: float) -> Shares:
        each = split_delta(delta / len(SPLIT_LOSSES))
        return {prefix + name: part for prefix in SPLIT_LOSSES for name, part in each.items()}

    def bound(self, found: Measurement) -> Bound:
        direct, *changes = (self._formula(found.pac_bayes_terms(p)) for p in SPLIT_LOSSES)
        value, excess = derived.recursive(found.terms["previous_bound"], direct, *changes)
        return Bound(value, {"direct_bound": direct, "excess_bound": excess})

    def check(self, found: Measurement) -> None:
        for prefix in SPLIT_LOSSES:
            found.check_monte_carlo(prefix)


class CumulantBound(Theorem):
    """PAC-Bayes-Chernoff, for the Gibbs predictor or for one draw.

    Args:
        two_moments: whether the loss's second moment is itself bounded from the rows.
        gradients: whether the cumulant needs a bound on the gradient's norm.
    """

    name = "chernoff"
    wording = Wording(
        "PAC-Bayes-Chernoff",
        terms={
            "clip": "Monte Carlo step clipped at",
            "variance_proxy": "Variance proxy",
            "psi": "Psi at the best lambda",
        },
        shares={
            "square_pac_bayes": "The inequality for the squared loss",
            "square_monte_carlo": "The Monte Carlo step for its square",
            "gradient_monte_carlo": "The Monte Carlo step for gradients",
        },
    )

    def __init__(self, is_gibbs: bool, two_moments: bool = False, gradients: bool = False) -> None:
        self.is_gibbs, self._two_moments, self._gradients = is_gibbs, two_moments, gradients

    def shares(self, delta: float) -> Shares:
        weights = {"pac_bayes": 4, "square_pac_bayes": 2 * self._two_moments}
        if self.is_gibbs:
            weights["monte_carlo"] = 1
            weights["square_monte_carlo"] = self._two_moments
            weights["gradient_monte_carlo"] = self._gradients
        return divided(delta, **{name: weight for name, weight in weights.items() if weight})

    def bound(self, found: Measurement) -> Bound:
        steps = {}
        if "clip" in found.terms:
            clip = found.terms["clip"]
            hidden = cramer.clipped_tail(found.terms["second_moment"], clip)
            steps["risk_bound"] = clip * found.terms["clipped_risk_bound"] + hidden
        if "square_pac_bayes" in found.shares and self.is_gibbs:
            steps["variance_proxy"] = classical.pac_bayes_kl(found.pac_bayes_terms("square_"))
        elif "square_pac_bayes" in found.shares:
            square = found.draw_terms(found.terms["square_risk"], "square_")
            steps["variance_proxy"] = derived.single_draw(square)
        terms, budget = found.terms | steps, self.complexity(found)
        risk = terms["risk_bound"] if self.is_gibbs else found.risk
        if "psi" in terms:
            value = risk + cramer.parametric_gap(terms["psi"], terms["psi_lambda"], budget)
        elif "variance_proxy" in terms:
            tail = terms.get("sub_gamma_scale", 0.0)
            value = risk + cramer.sub_gamma_gap(terms["variance_proxy"], tail, budget, math)
        else:  # The exact cumulant of a loss that is 0 or 1 gives Langford and Seeger's bound.
            value = classical.kl_inverse(risk, budget)
        return Bound(
            classical.round_up(value) if found.is_bounded else classical.inflate(value), steps
        )

    def check(self, found: Measurement) -> None:
        if "clip" in found.terms:
            found.check_monte_carlo("clipped_", share="monte_carlo")
        elif self.is_gibbs:
            found.check_monte_carlo()
        if self.is_gibbs and "square_pac_bayes" in found.shares:
            found.check_monte_carlo("square_")

    def complexity(self, found: Measurement) -> float:
        kl = found.kl if self.is_gibbs else found.terms["log_ratio"]
        terms = Terms(0.0, kl, found.n, found.shares["pac_bayes"], found.terms["log_priors"])
        events = found.count("chernoff_events") if "chernoff_events" in found.terms else 1
        return max(0.0, cramer.complexity(terms, events))


class DrawWithinSubset(Theorem):
    """For a rate among some of the `terms["rows"]` that one draw's posterior trained on."""

    name = "single-draw"
    wording = Wording("PAC-Bayes-kl for a single draw, within each subset")

    def shares(self, delta: float) -> Shares:
        return {"pac_bayes": delta}

    def bound(self, found: Measurement) -> Bound:
        complexity = found.terms["log_ratio"] + found.terms["log_priors"]
        rows, delta = max(found.count("rows"), found.n), found.shares["pac_bayes"]
        return Bound(derived.within_subset(found.risk, found.n, rows, complexity, delta))


class GibbsWithinSubset(Theorem):
    """The same for new draws, where the subset does not depend on the predictions."""

    name = "kl"
    wording = Wording("PAC-Bayes-kl within each subset")

    def shares(self, delta: float) -> Shares:
        return split_delta(delta)

    def bound(self, found: Measurement) -> Bound:
        assert found.kl is not None
        n, complexity = found.n, found.kl + found.terms["log_priors"]
        draws = n * found.count("passes")
        rate = sampling.chernoff_kl(found.risk, draws, found.shares["monte_carlo"])
        return Bound(derived.within_subset(rate, n, n, complexity, found.shares["pac_bayes"]))


_FOR_GIBBS = [
    *map(GibbsBound, FORMULAS),
    LocalizedBound("localized", "Localized PAC-Bayes, Phi form", localized.phi_form),
    LocalizedBound(
        "localized-bernstein", "Localized PAC-Bayes, Bernstein form", localized.bernstein_form
    ),
]
_DRAW_KL = Formula("PAC-Bayes-kl for a single draw", derived.single_draw)
_DRAW_MIXTURE = Formula("A mixture of Catoni's bounds, for a single draw", classical.mixture)

# By the `predictor=` and the `method=` of `certify`.
THEOREMS: dict[str, dict[str, Theorem]] = {
    "gibbs": {**{each.name: each for each in _FOR_GIBBS}, "chernoff": CumulantBound(True)},
    "draw": {
        "kl": DrawBound("single-draw", _DRAW_KL),
        "mixture": DrawBound("single-draw-mixture", _DRAW_MIXTURE),
        "chernoff": CumulantBound(False),
    },
    "mean": {each.name: MeanBound(each) for each in _FOR_GIBBS},
    "vote": {each.name: VoteBound(each) for each in _FOR_GIBBS},
}
THEOREMS_AFTER_PREVIOUS: dict[str, dict[str, Theorem]] = {
    "gibbs": {
        "kl": RecursiveBound("kl", "Recursive PAC-Bayes, split-kl"),
        "mixture": RecursiveBound(
            "mixture", "Recursive PAC-Bayes, with a mixture of Catoni's bounds"
        ),
    }
}
