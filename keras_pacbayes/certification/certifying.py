"""`certify`."""

from collections.abc import Mapping
from typing import Any

from keras_pacbayes import _arguments
from keras_pacbayes.bounds.methods import METHODS
from keras_pacbayes.certification import assumptions
from keras_pacbayes.certification.auditing import audited
from keras_pacbayes.certification.certificate import Certificate
from keras_pacbayes.certification.gibbs import Job, gibbs_finding
from keras_pacbayes.certification.issuing import Request, issue, noise_for
from keras_pacbayes.certification.sample import read_sample
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.models.stochastic_model import StochasticModel, require_stochastic

PREDICTORS = ("gibbs",)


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
    passes: int | None = None,
    batch_size: int | None = None,
    verbose: bool = True,
) -> Certificate:
    """Proves an upper bound on the model's mean loss on new data.

    Args:
        model: the result of `make_stochastic`.
        x: inputs that the prior has not seen, or a dataset of (inputs, labels). The posterior may
            have trained on them. Pass the original rows, without augmentation.
        y: labels; None with a dataset.
        delta: the whole probability that the certificate is false.
        method: "kl", "catoni", "mcallester", "localized" or "localized-bernstein".
        loss: a name or an instance from `kpb.losses`, a list or dict of those for several outputs,
            or a function (y_true, y_pred) that returns one value in [0, 1] per example.
        predictor: "gibbs", which draws new weights for each prediction.
        groups: one id per row, where rows share a source. The bound is then per group.
        seed: changes the Monte Carlo noise, which otherwise follows from the model and the rows.
        attempts: how many certificates you may choose among. Each is computed at delta / attempts.
        duplicates: with "copies", identical inputs count once. "natural" attests that they are
            independent examples.
        from_logits: whether the outputs are logits. By default this is read from the model.
        passes: how often each row is evaluated. The default makes the Monte Carlo term small.
        batch_size: rows per forward pass. The default follows the network's size.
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
    request = check_options(locals())
    sample, usage = audited(
        model, lambda: read_sample(model, x, y, groups, duplicates, loss, from_logits)
    )
    digest = model.digest()
    noise = noise_for(digest, sample, request.seed)
    job = Job(model, sample, usage, noise, passes, batch_size, bool(verbose))
    finding = gibbs_finding(job, method, request.delta / request.attempts)
    model.record.used_rows = model.record.used_rows.merged(Footprint.of(sample.census))
    prior = assumptions.declared_prior(model)
    return issue(finding, request, sample, prior, assumptions.about_prior(model), {"model": digest})


def check_options(options: Mapping[str, Any]) -> Request:
    """Checks those of `certify`'s arguments that need neither the model nor the rows."""
    _arguments.choice("method", options["method"], METHODS)
    _arguments.optional_integer("passes", options["passes"])
    _arguments.optional_integer("batch_size", options["batch_size"])
    return Request(
        _arguments.choice("predictor", options["predictor"], PREDICTORS),
        _arguments.fraction("delta", options["delta"], 0.05),
        _arguments.integer("attempts", options["attempts"]),
        _arguments.optional_integer("seed", options["seed"], minimum=0),
    )
