"""`certify`."""

import functools
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_pacbayes import _devices, _files
from keras_pacbayes._version import __version__
from keras_pacbayes.certification import assumptions, chernoff, draw, recursive
from keras_pacbayes.certification.auditing import Audit, audited
from keras_pacbayes.certification.certificate import Certificate
from keras_pacbayes.certification.freshness import Role
from keras_pacbayes.certification.gibbs import Job, gibbs_finding
from keras_pacbayes.certification.issuing import Context, Finding, Request, issue, noise_for
from keras_pacbayes.certification.loss_record import loss_config
from keras_pacbayes.certification.mean import mean_finding
from keras_pacbayes.certification.options import check_options
from keras_pacbayes.certification.sample import Sample, read_sample
from keras_pacbayes.certification.vote import vote_finding
from keras_pacbayes.certification.work import Work
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.cumulants import Cumulant
from keras_pacbayes.losses.decisions import DecisionRule
from keras_pacbayes.models.attack import PGD
from keras_pacbayes.models.inference import FixedWeights, probing_draw
from keras_pacbayes.models.signature import sampled
from keras_pacbayes.models.stochastic_model import StochasticModel, require_stochastic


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
    duplicates: str = "copies",
    from_logits: bool | None = None,
    votes: int = 32,
    unlabelled: Any = None,
    unlabelled_groups: Any = None,
    trained_on: Any = None,
    attack: PGD | None = None,
    cumulant: Cumulant | None = None,
    previous: Certificate | None = None,
    passes: int | None = None,
    batch_size: int | None = None,
    checkpoint: _files.FilePath | None = None,
    verbose: bool = True,
) -> Certificate:
    """Proves an upper bound on the model's mean loss on new data.

    Under `tf.distribute` or `keras.distribution` the work is shared out, and every process must
    make the same call.

    Args:
        model: the result of `make_stochastic`.
        x: inputs that the prior has not seen, or a dataset of (inputs, labels). The posterior may
            have trained on them. Pass the original rows, without augmentation.
        y: labels; None with a dataset.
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
        duplicates: with "copies", identical inputs count once. "natural" attests that they are
            independent examples.
        from_logits: whether the outputs are logits. By default this is read from the model.
        votes: for "vote", the number of draws. The bound also holds for any larger number.
        unlabelled: for "mean", inputs that nothing was trained or certified on.
        unlabelled_groups: their group ids, where `groups` is given.
        trained_on: for "mean", the dataset that the posterior was trained on, if it was not arrays.
            As `(x, y, groups)`, it also gives their groups to rows that were recorded without.
        attack: for "gibbs" and "draw", certify the error rate under this attack, which sees the
            drawn weights.
        cumulant: for "chernoff", an assumption from `kpb.chernoff`. An `Unbounded` loss needs one.
            A bounded loss does not, and its second moment is then bounded from the rows.
        previous: for Recursive PAC-Bayes, the Gibbs certificate of the model given to
            `next_stage`, or a `holdout_bound` on the prior network. Its delta is part of `delta`,
            once for each attempt and each prior tried.
        passes: how often each row is evaluated. The default makes the Monte Carlo term small.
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
    options = dict(locals())
    require_stochastic(model, "certify")
    request, sample, audit = prepare(options)
    return certified(options, request, sample, audit, whole=sample)


def with_defaults(model: Any, x: Any, y: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """All of `certify`'s arguments by name."""
    call = inspect.signature(certify).bind(model, x, y, **options)
    call.apply_defaults()
    return dict(call.arguments)


def prepare(options: Mapping[str, Any]) -> tuple[Request, Sample, Audit]:
    request = check_options(options)
    names = ("model", "x", "y", "groups", "duplicates", "loss", "from_logits", "attack")
    read = functools.partial(read_sample, *(options[name] for name in names))
    return request, *audited(options["model"], read, Role.PAC_BAYES, options["trained_on"])


def certified(
    options: Mapping[str, Any], request: Request, sample: Sample, audit: Audit, whole: Sample
) -> Certificate:
    """The certificate on `sample`, which is all or part of the audited rows `whole`."""
    model = options["model"]
    digest = model.digest()
    work = _work(options, sample, digest, noise_for(digest, whole, request.seed))
    job = Job(model, sample, audit.usage, work, options["passes"], options["batch_size"])
    finding = _finding(job, request.delta / request.attempts, options, audit)
    model.record.used_rows = model.record.used_rows.merged(Footprint.of(whole.census))
    context = Context(
        audit,
        assumptions.declared_prior(model),
        assumptions.about_prior(model, request.attempts),
        {"model": digest},
    )
    return issue(model, finding, request, sample, context)


def _work(
    options: Mapping[str, Any], sample: Sample, model: str, noise: np.random.Generator
) -> Work:
    loss, cumulant = sample.loss.loss, options["cumulant"]
    if options["checkpoint"] is not None and not loss_config(loss):
        raise CertificationError(
            "`checkpoint` needs a bounded loss from `kpb.losses`: a change to any other between "
            "two runs could go unnoticed. Leave `checkpoint` out."
        )
    constants = cumulant and {k: v for k, v in vars(cumulant).items() if not callable(v)}
    subject = (
        *(__version__, keras.backend.backend(), model),
        *(loss.name, loss_config(loss), str(options["attack"]), constants),
        options["previous"] and options["previous"].predictor,
        *(options[name] for name in ("method", "predictor", "delta", "attempts")),
    )
    folder = None if options["checkpoint"] is None else Path(options["checkpoint"])
    team = _devices.team_of(options["model"])
    return Work(
        noise, bool(options["verbose"]), team, folder, repr(subject), _trial(options, sample)
    )


def _trial(options: Mapping[str, Any], sample: Sample) -> tuple[float, ...]:
    if options["checkpoint"] is None:
        return ()
    model = options["model"]
    run, values = FixedWeights(model.network, model.centres()), [v for _, v in probing_draw(model)]
    outputs = run(values, sample.probe.x, np.random.default_rng(0)).values
    return tuple(value for leaf in keras.tree.flatten(outputs) for value in sampled(leaf, 512))


def _finding(job: Job, delta: float, options: Mapping[str, Any], audit: Audit) -> Finding:
    method, predictor = options["method"], options["predictor"]
    if previous := options["previous"]:
        if problems := recursive.mismatches(job.model, job.sample, audit.scope, previous):
            raise CertificationError(problems)
        return recursive.recursive_finding(job, method, delta, previous)
    if method == chernoff.METHOD:
        return chernoff.chernoff_finding(job, predictor, delta, options["cumulant"])
    if predictor == "draw":
        return draw.draw_finding(job, method, delta)
    if predictor == "mean":
        fresh = (options[name] for name in ("unlabelled", "unlabelled_groups", "trained_on"))
        return mean_finding(job, method, delta, *fresh)
    if predictor == "vote":
        DecisionRule.of(job.sample.loss.loss, '`predictor="vote"`')
        return vote_finding(job, method, delta, int(options["votes"]))
    return gibbs_finding(job, method, delta)
