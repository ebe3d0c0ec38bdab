"""`certify`, `certify_per_class` and `audit`: the entry points that need a posterior."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from keras_pacbayes import _checks as checks
from keras_pacbayes._files import FilePath, check_folder
from keras_pacbayes._text import some
from keras_pacbayes.backend.attack import PGD, check_attack
from keras_pacbayes.backend.outputs import same_signature
from keras_pacbayes.bounds import pac_bayes
from keras_pacbayes.bounds.budget import Budget, Shares
from keras_pacbayes.bounds.classical import MINIMUM_ROWS
from keras_pacbayes.bounds.pac_bayes import THEOREMS, THEOREMS_AFTER_PREVIOUS, CumulantBound
from keras_pacbayes.bounds.theorem import InconsistentError, Theorem
from keras_pacbayes.certificates.certificate import Certificate, require_certificate
from keras_pacbayes.certificates.evidence import DRAW, GIBBS, KINDS, MEAN, PRIOR, VOTE
from keras_pacbayes.certificates.verification import check_arithmetic
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.sources import Given
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees.auditing import Audit, audit_unlabelled, check
from keras_pacbayes.guarantees.classes import class_numbers
from keras_pacbayes.guarantees.holdout import held_out_method, held_out_part
from keras_pacbayes.guarantees.issuing import Finding, Method, issue
from keras_pacbayes.guarantees.predictor import Effort, Role
from keras_pacbayes.guarantees.reading import Declared, Reading, read_sample
from keras_pacbayes.losses import cumulants
from keras_pacbayes.losses.cumulants import Cumulant, check_cumulant
from keras_pacbayes.losses.model_loss import with_class_axis
from keras_pacbayes.losses.regression import Unbounded, require_bounded
from keras_pacbayes.losses.resolving import DecisionRule, loss_config
from keras_pacbayes.models import methods
from keras_pacbayes.models.digests import is_same_preprocessor
from keras_pacbayes.models.predictors import Posterior
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import require_stochastic

PREDICTOR_NAMES = tuple(THEOREMS)
METHOD_NAMES = tuple(dict.fromkeys(name for offered in THEOREMS.values() for name in offered))
_VOTES = 32


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `certify`, which documents them."""

    delta: float = 0.05
    method: str = "kl"
    loss: Any = "zero_one"
    predictor: str = "gibbs"
    groups: Any = None
    seed: int | None = None
    attempts: int = 1
    duplicates: str | None = None
    from_logits: bool | None = None
    votes: int = _VOTES
    unlabelled: Any = None
    unlabelled_groups: Any = None
    trained_on: Any = None
    held_out: bool = False
    prevalence: str | None = None
    attack: PGD | None = None
    cumulant: Cumulant | None = None
    previous: Certificate | None = None
    passes: int | None = None
    batch_size: int | None = None
    checkpoint: FilePath | None = None
    verbose: bool = True

    @property
    def reading(self) -> Reading:
        return Reading(self.loss, self.duplicates, self.from_logits)

    @property
    def declared(self) -> Declared:
        return Declared(self.trained_on, self.held_out, self.prevalence, self.attempts)

    @property
    def effort(self) -> Effort:
        cumulant, previous = self.cumulant, self.previous
        constants = cumulant and {k: v for k, v in vars(cumulant).items() if not callable(v)}
        proof = (self.method, self.predictor, previous and previous.predictor, constants)
        subject = repr((proof, self.delta, self.attempts))
        sizes = (self.passes, self.batch_size)
        return Effort(self.seed, self.attack, *sizes, self.checkpoint, bool(self.verbose), subject)

    def checked(self) -> "Options":
        """After checking each argument on its own, and with NumPy's numbers as Python's."""
        if self.checkpoint is not None:
            check_folder(self.checkpoint, "checkpoint")
        return replace(
            self,
            delta=checks.fraction("delta", self.delta, 0.05),
            seed=checks.optional_integer("seed", self.seed, minimum=0),
            attempts=checks.integer("attempts", self.attempts),
            votes=checks.integer("votes", self.votes),
            attack=check_attack(self.attack),
            cumulant=check_cumulant(self.cumulant),
            passes=checks.optional_integer("passes", self.passes),
            batch_size=checks.optional_integer("batch_size", self.batch_size),
        )

    def theorem(self) -> Theorem:
        """After all checks that need neither a model nor rows."""
        theorem = self._offered()
        if self.previous is not None:
            self._check_previous(self.previous)
        self._check_cumulant(theorem)
        self._refuse_what_does_not_apply()
        return theorem

    def _offered(self) -> Theorem:
        method = checks.choice("method", self.method, METHOD_NAMES)
        predictor = checks.choice("predictor", self.predictor, PREDICTOR_NAMES)
        offered = THEOREMS if self.previous is None else THEOREMS_AFTER_PREVIOUS
        if method in offered.get(predictor, ()):
            return offered[predictor][method]
        if predictor in offered:
            remedy = f"Use one of the methods {some(list(offered[predictor]))}."
        else:
            remedy = f"Use one of the predictors {some(sorted(offered))}."
        together = "" if self.previous is None else " and `previous`"
        raise ValueError(
            f'`method="{method}"` has no bound for `predictor="{predictor}"`{together}. {remedy}'
        )

    def _check_previous(self, previous: Certificate) -> None:
        try:
            check_arithmetic(require_certificate(previous, "previous"))
        except InconsistentError as error:
            raise CertificationError(
                f"`previous` is inconsistent: {error}. Issue it again."
            ) from None
        if self.delta <= previous.delta:
            raise CertificationError(
                f"`delta={self.delta:g}` is the total, and `previous` has spent {previous.delta:g} "
                "already. Raise `delta`. To leave room for updates, give each stage a share of the "
                "total."
            )

    def _check_cumulant(self, theorem: Theorem) -> None:
        cumulant = self.cumulant
        if not (cumulant and isinstance(theorem, CumulantBound)):
            require_bounded(self.loss)
            if cumulant:
                raise ValueError('`cumulant` needs `method="chernoff"`.')
            return
        if not theorem.is_gibbs:
            return
        has_moment = isinstance(cumulant, cumulants.SecondMoment) or cumulant.second_moment
        if isinstance(self.loss, Unbounded) and not has_moment:
            raise CertificationError(
                "Rare draws could have any loss, so the Monte Carlo step needs its own assumption. "
                'Give the cumulant a `second_moment=`, or use `predictor="draw"`, which needs none.'
            )
        if isinstance(cumulant, cumulants.EmpiricalInputGradient) and cumulant.largest is None:
            raise CertificationError(
                "Rare draws could have any gradient, so the Monte Carlo step needs its own "
                'assumption. Give the cumulant `largest=`, or use `predictor="draw"`, which needs '
                "none."
            )

    def _refuse_what_does_not_apply(self) -> None:
        if (self.predictor == MEAN.name) != (self.unlabelled is not None):
            raise ValueError(
                '`predictor="mean"` and `unlabelled=` go together: the mean is compared with draws '
                'on inputs that nothing was trained on. `predictor="draw"` needs none.'
            )
        if self.unlabelled is None and self.unlabelled_groups is not None:
            raise ValueError("`unlabelled_groups` needs `unlabelled`.")
        if self.attack and self.predictor in (MEAN.name, VOTE.name):
            raise ValueError(
                f"An attack on the {self.predictor} depends on the posterior, which no PAC-Bayes "
                'bound allows. Use `predictor="draw"`, or `holdout_bound` with `attack`.'
            )
        if self.votes != _VOTES and self.predictor != VOTE.name:
            raise ValueError('`votes` is for `predictor="vote"`. Leave it out.')
        if self.passes is not None and self.predictor == DRAW.name:
            raise ValueError(
                "One draw meets each row once, so `passes` does not apply. Leave it out."
            )


def certify(
    model: StochasticModel,
    x: Any,
    y: Any = None,
    *,
    delta: float = 0.05,
    method: str = "kl",
    loss: Any = "zero_one",
    predictor: str = "gibbs",
    groups: Any = None,
    seed: int | None = None,
    attempts: int = 1,
    duplicates: str | None = None,
    from_logits: bool | None = None,
    votes: int = 32,
    unlabelled: Any = None,
    unlabelled_groups: Any = None,
    trained_on: Any = None,
    held_out: bool = False,
    prevalence: str | None = None,
    attack: PGD | None = None,
    cumulant: Cumulant | None = None,
    previous: Certificate | None = None,
    passes: int | None = None,
    batch_size: int | None = None,
    checkpoint: FilePath | None = None,
    verbose: bool = True,
) -> Certificate:
    """Proves an upper bound on the model's mean loss on new data.

    Under `tf.distribute` or `keras.distribution` the work is shared out, and every process must
    make the same call.

    Args:
        model: the result of `make_stochastic`.
        x: inputs that the prior has not seen, or a dataset of (inputs, labels). The posterior may
            have trained on them. Pass the original rows, without augmentation.
        y: labels; None with a dataset, or with the texts of a language model.
        delta: the whole probability that the certificate is false.
        method: "kl", "mixture" (tighter at a small KL), "catoni", "mcallester", "localized",
            "localized-bernstein" or "chernoff".
        loss: a name or an instance from `kpb.losses`, a list or dict of those for several outputs,
            or a function (y_true, y_pred) that returns one value in [0, 1] per example.
        predictor: "gibbs" draws new weights for each prediction. "vote" takes the plurality of
            `votes` new draws. "draw" is one fixed draw and "mean" the posterior mean; `export`
            gives either as a plain model. "vote" and "mean" need the error rate of one output.
        groups: one id per row, where rows share a source. The bound is then on the mean over
            new groups.
        seed: changes the Monte Carlo noise, which otherwise follows from the model and the rows.
        attempts: how many certificates you may choose among. Each is computed at delta / attempts.
        duplicates: what identical inputs are: "copies", which count once, or "natural" for
            independent examples. By default the bound holds in either case.
        from_logits: whether the outputs are logits. By default this is read from the model.
        votes: for "vote", the number of draws. The bound also holds for any larger number.
        unlabelled: for "mean", inputs that nothing was trained or certified on.
        unlabelled_groups: their group ids, where `groups` is given.
        trained_on: for "mean", the dataset that the posterior was trained on, if it was not arrays.
            As `(x, y, groups)`, it also gives their groups to rows that were recorded without.
        held_out: for "mean", in place of `trained_on`, declares that the posterior has not seen
            the unlabelled rows.
        prevalence: where the class frequencies differ far from those of the training rows, which
            are like new data's: "rows" for these, or "training", which allows no error rate.
        attack: for "gibbs" and "draw", certify the error rate under this attack, which sees the
            drawn weights.
        cumulant: for "chernoff", an assumption from `kpb.chernoff`. An `Unbounded` loss needs one.
            A bounded loss does not, and its second moment is then bounded from the rows.
        previous: for Recursive PAC-Bayes, the Gibbs certificate of the model given to
            `next_stage`, or a `holdout_bound` on the prior network. Its delta is part of `delta`,
            once for each attempt and each prior tried.
        passes: for all but "draw", how often each row is evaluated. The default makes the Monte
            Carlo term small.
        batch_size: rows per forward pass. The default follows the network's size.
        checkpoint: a folder for finished work. After an interruption, the same call goes on from
            there to the same result. It needs a built-in, bounded loss.
        verbose: show a progress bar.

    Raises:
        CertificationError: listing everything found that would void the certificate.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(500, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> model = kpb.make_stochastic(net, prior_source="untrained")
    >>> certificate = certify(model, x, x[:, 0] > 0, verbose=False)
    >>> certificate.n, certificate.bound > certificate.empirical_risk
    (500, True)
    """
    arguments = locals()
    posterior = Posterior(require_stochastic(model, "certify"))
    options = Options(**{each.name: arguments[each.name] for each in fields(Options)}).checked()
    theorem, given = options.theorem(), Given.of(x, y, groups)
    sample = read_sample(posterior, given, options.reading, options.declared, Role.PAC_BAYES)
    audited = check(posterior, sample, options.declared, Role.PAC_BAYES)
    chosen = chosen_method(theorem, audited, options)
    budget = Budget.of(options.delta).among(attempts=audited.attempts)
    if previous is not None:
        budget = _after(previous, budget, posterior)
    return issue(chosen, audited, audited.meter(options.effort), budget)


def certify_per_class(
    model: StochasticModel,
    x: Any,
    y: Any = None,
    *,
    classes: Sequence[int | str] | None = None,
    **options: Any,
) -> dict[Any, Certificate]:
    """Bounds the error rate within each true class, which is one minus its recall.

    `delta` is split equally, so that all the certificates hold together. With `predictor="draw"`
    they cover the same draw.

    Args:
        model: the result of `make_stochastic`.
        x: as for `certify`, or all that `fit_and_certify` had.
        y: as for `certify`.
        classes: those to certify, chosen without looking at their errors. The default is all.
        **options: those of `certify`, except `predictor="mean"`, `cumulant`, `previous` and
            `prevalence`.

    Returns:
        A certificate for each class, by its name if the model has names, or else by its number.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(500, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> model = kpb.make_stochastic(net, prior_source="untrained")
    >>> certify_per_class(model, x, x[:, 0] > 1, predictor="draw")[1].n
    84
    """
    posterior = Posterior(require_stochastic(model, "certify_per_class"))
    asked = Options(**options)
    if asked.predictor == MEAN.name:
        raise ValueError(
            'Unlabelled rows have no class. Use `predictor="draw"` in place of "mean".'
        )
    if asked.previous is not None:
        raise CertificationError("`previous` speaks of all new data, not of a class. Leave it out.")
    if asked.cumulant is not None:
        raise CertificationError(
            "A `cumulant` speaks of all new data, and need not hold within a class. Leave it out."
        )
    if asked.prevalence is not None:
        raise ValueError("The error within a class does not depend on `prevalence`. Leave it out.")
    asked = asked.checked()
    theorem, history = asked.theorem(), posterior.history
    given = Given.of(x, y, asked.groups)
    whole = read_sample(posterior, given, asked.reading, asked.declared, Role.PAC_BAYES)
    kept, split = held_out_part(history, whole)
    audited = check(posterior, whole.part(kept), asked.declared, Role.PAC_BAYES, by_class=True)
    parts = _by_class(audited, classes)

    budget = Budget.of(asked.delta).among(classes=len(parts), attempts=audited.attempts)
    route = posterior.route(KINDS[asked.predictor])
    if route.is_held_out and history.certified_as and "method" not in options:
        if asked.passes is not None:
            raise ValueError(
                "These rows are held out from the model, and a hold-out bound meets each once. "
                "Leave `passes` out, or give a `method` for a PAC-Bayes bound."
            )
        method = held_out_method(route.kind, audited)
        budget = budget.among(candidates=audited.candidates)
    else:
        method = chosen_method(theorem, audited, asked)
    names, found = audited.rows.source.form.classes, {}
    for label, part in parts.items():
        meter = replace(audited.meter(asked.effort), rows=part)
        terms = {**split, "class": label}
        found[names[label] if names else label] = issue(method, audited, meter, budget, terms)
    return found


def audit(
    model: StochasticModel,
    x: Any = None,
    y: Any = None,
    *,
    loss: Any = "zero_one",
    groups: Any = None,
    duplicates: str | None = None,
    from_logits: bool | None = None,
    trained_on: Any = None,
    prevalence: str | None = None,
) -> None:
    """Runs the checks of `certify` without computing a bound, so that they can precede training.

    Without `x`, the model is checked on made-up inputs and the rows are not checked.

    Args:
        model: the result of `make_stochastic`.
        x: as for `certify`.
        y: as for `certify`.
        loss: as for `certify`.
        groups: as for `certify`.
        duplicates: as for `certify`.
        from_logits: as for `certify`.
        trained_on: as for `certify`.
        prevalence: as for `certify`.

    Raises:
        CertificationError: listing every problem found.

    Example:

    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    >>> audit(kpb.make_stochastic(net, prior_source="untrained"))
    """
    posterior = Posterior(require_stochastic(model, "audit"))
    declared = Declared(trained_on, prevalence=prevalence)
    if x is not None:
        given, reading = Given.of(x, y, groups), Reading(loss, duplicates, from_logits)
        sample = read_sample(posterior, given, reading, declared, Role.PAC_BAYES)
        check(posterior, sample, declared, Role.PAC_BAYES)
        return
    declared.check()
    posterior.check_ready()
    if problems := posterior.review(None, None, Role.PAC_BAYES, False).problems:
        raise CertificationError(problems)


def chosen_method(theorem: Theorem, audited: Audit, options: Options) -> Method:
    """It refuses the rows and losses that the theorem does not cover."""
    measure: Callable[[Any, Shares], Finding]
    match theorem:
        case pac_bayes.DrawBound():
            measure = methods.for_a_draw
        case pac_bayes.VoteBound():
            DecisionRule.of(audited.loss, '`predictor="vote"`')
            measure = partial(methods.for_a_vote, theorem, options.votes)
        case pac_bayes.MeanBound():
            measure = partial(methods.for_the_mean, theorem, _audit_unlabelled(audited, options))
        case CumulantBound():
            two_moments = options.cumulant is None and not audited.loss.is_zero_or_one()
            gradients = isinstance(options.cumulant, cumulants.EmpiricalInputGradient)
            theorem = CumulantBound(theorem.is_gibbs, two_moments, gradients)
            measure = partial(methods.with_a_cumulant, theorem, options.cumulant)
        case _ if options.previous is not None:
            _check_previous(options.previous, audited, options)
            measure = partial(methods.after_previous, options.previous)
        case _:
            measure = partial(methods.for_gibbs, theorem)
    return Method(theorem, measure)


def _audit_unlabelled(audited: Audit, options: Options) -> Audit:
    """The rows on which the mean is compared with draws."""
    if DecisionRule.of(audited.loss, '`predictor="mean"`').loss.ignore_label is not None:
        raise CertificationError(
            '`predictor="mean"` cannot use `ignore_label` or skip padding: unlabelled rows do '
            'not show which positions count. Use `predictor="draw"`.'
        )
    if (options.unlabelled_groups is None) != (audited.rows.census.groups is None):
        raise CertificationError(
            "The error and the disagreement must both have groups, or neither. Pass `groups=` "
            "and `unlabelled_groups=` together."
        )
    given = Given.of(options.unlabelled, None, options.unlabelled_groups)
    reading = Reading(duplicates=audited.rows.duplicates)
    declared = options.declared._replace(rows="the unlabelled rows")
    return audit_unlabelled(audited.predictor, given, reading, declared, audited.rows.census)


def _check_previous(previous: Certificate, audited: Audit, options: Options) -> None:
    """`previous` must bound the very risk that the excess loss is measured against."""
    assert isinstance(audited.predictor, Posterior)
    problems = []
    if not _is_for_the_start(audited.predictor, previous):
        problems.append(
            "`previous` is not for the predictor that this model started from. Pass the Gibbs "
            "certificate of the model given to `next_stage`, as it was then, or a "
            "`holdout_bound` on this model's prior network."
        )
    losses = (previous.loss_config, loss_config(audited.loss))
    if not losses[0] or len({json.dumps(each, sort_keys=True) for each in losses}) > 1:
        problems.append(
            "`previous` must be for the same built-in loss with the same settings. Certify "
            "both with one `loss=`."
        )
    if previous.attack or options.attack:
        problems.append("`previous` cannot be combined with an attack. Leave one of them out.")
    if (previous.unit == "group") != (audited.rows.unit == "group"):
        problems.append("Both certificates must have groups, or neither. Pass `groups=` to both.")
    if "class" in previous.terms or previous.leaves_out:
        problems.append(
            f"`previous` speaks of {previous.population!r}, and not of all new data. Issue it "
            "again with `certify` or `holdout_bound`."
        )
    if problems:
        raise CertificationError(problems)


def _is_for_the_start(posterior: Posterior, previous: Certificate) -> bool:
    model = posterior.model
    if not is_same_preprocessor(previous.digests, model.network):
        return False
    facts = model.record.facts
    if previous.predictor == GIBBS.name:
        is_parent = facts.parent is not None and previous.digests.get("model") == facts.parent
        return is_parent and same_signature(
            model.network, facts.parent_signature, previous.signature
        )
    centre = posterior.of_kind(PRIOR)
    has_weights = previous.digests.get("network") == centre.digests()["network"]
    return has_weights and centre.has_signature(previous.signature)


def _after(previous: Certificate, budget: Budget, posterior: Posterior) -> Budget:
    """Each prior that was tried has an earlier certificate, and any may be the lucky one."""
    facts = posterior.model.record.facts
    unpaid = math.ceil(facts.candidates / max(previous.terms.get("candidates", 1), 1))
    tried = facts.parents_tried if previous.predictor == GIBBS.name else unpaid
    if tried * previous.delta >= budget.left:
        raise CertificationError(
            f"`delta` is the total and gives each attempt {budget.left:g}, but `previous` has "
            f"spent {previous.delta:g} for each of the {tried:,} priors tried. Raise `delta`, or "
            "issue the earlier certificate with a smaller one."
        )
    return budget.after(tried * previous.delta)


def _by_class(audited: Audit, classes: Any) -> dict[int, Rows]:
    rows, loss = audited.rows, audited.loss
    shape = with_class_axis(loss.shapes[DecisionRule.of(loss, "`certify_per_class`").position])
    if len(shape) > 2:
        raise ValueError("`certify_per_class` needs one label per example, not per pixel or token.")
    names, count = rows.source.form.classes, max(shape[-1], 2)
    wanted = range(count) if classes is None else class_numbers(classes, names, count)
    parts = {label: rows.of_class(label) for label in wanted}
    enough = {label: part for label, part in parts.items() if part and part.n >= MINIMUM_ROWS}
    if rare := [names[label] if names else label for label in parts if label not in enough]:
        raise CertificationError(
            f"The classes {rare} have fewer than {MINIMUM_ROWS} independent {rows.unit}s. Add "
            "data, or leave them out with `classes=`."
        )
    return enough
