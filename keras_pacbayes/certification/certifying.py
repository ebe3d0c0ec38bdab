"""`certify`."""

from typing import Any

from keras_pacbayes._support import storage
from keras_pacbayes.auditing.auditor import Auditor
from keras_pacbayes.auditing.freshness import Role
from keras_pacbayes.certificates.arithmetic import check_arithmetic
from keras_pacbayes.certificates.certificate import Certificate, require_certificate
from keras_pacbayes.certification.issuing import prove
from keras_pacbayes.certification.meters import shared_meter
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.forward.attack import PGD
from keras_pacbayes.losses.cumulants import Cumulant
from keras_pacbayes.models.any_model import require_stochastic
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.proofs.base import InconsistentError, Proof
from keras_pacbayes.proofs.options import Options
from keras_pacbayes.proofs.table import requested_proof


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
    checkpoint: storage.FilePath | None = None,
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
    model = require_stochastic(model, "certify")
    options = Options(
        delta=delta,
        method=method,
        loss=loss,
        predictor=predictor,
        groups=groups,
        seed=seed,
        attempts=attempts,
        duplicates=duplicates,
        from_logits=from_logits,
        votes=votes,
        unlabelled=unlabelled,
        unlabelled_groups=unlabelled_groups,
        trained_on=trained_on,
        held_out=held_out,
        prevalence=prevalence,
        attack=attack,
        cumulant=cumulant,
        previous=previous,
        passes=passes,
        batch_size=batch_size,
        checkpoint=checkpoint,
        verbose=verbose,
    ).checked()
    proof = checked_proof(options)
    auditor = Auditor(model, Role.PAC_BAYES, options.declared)
    rows, scoring = auditor.read_labelled(Given.of(x, y, groups), options.reading)
    audit = auditor.check(rows, scoring)
    return prove(proof, audit, shared_meter(audit, scoring, options), options)


def checked_proof(options: Options) -> Proof:
    """The proof that `options` ask for, after all checks that need neither a model nor rows."""
    proof = requested_proof(options)
    if options.previous is not None:
        try:
            check_arithmetic(require_certificate(options.previous, "previous"))
        except InconsistentError as error:
            raise CertificationError(
                f"`previous` is inconsistent: {error}. Issue it again."
            ) from None
    proof.check_options(options)
    return proof
