import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats
from support import certify, compiled, mlp, untrained
from support_numpy import blobs

import keras_pacbayes as kpb
from keras_pacbayes.certificates.evidence import MEAN
from keras_pacbayes.data.sources import Given
from keras_pacbayes.guarantees.auditing import check
from keras_pacbayes.guarantees.holdout import held_out_method
from keras_pacbayes.guarantees.outside import open_predictor
from keras_pacbayes.guarantees.predictor import Role
from keras_pacbayes.guarantees.reading import Declared, Reading, read_sample

PRIOR, TRAINING, FRESH = (blobs(100, seed) for seed in range(3))


def clopper_pearson(network, x, y):
    errors = int(np.sum(np.argmax(network(x), -1) != y))
    return stats.beta.ppf(0.95, errors + 1, len(x) - errors)


def test_it_covers_the_prior_network_and_the_posterior_only_on_fresh_rows():
    network = mlp()
    model = compiled(kpb.make_stochastic(network, prior_data=PRIOR, prior_scale=1.0), 100, rate=0.1)
    model.fit(*TRAINING, batch_size=100, epochs=10, verbose=0)

    prior = kpb.holdout_bound(model, *TRAINING)
    assert (prior.predictor, prior.kl, prior.method) == ("prior", None, "clopper-pearson")
    assert prior.bound == pytest.approx(clopper_pearson(network, *TRAINING))
    assert kpb.holdout_bound(network, *TRAINING).bound == prior.bound
    mean = kpb.holdout_bound(model, *FRESH, predictor="mean")
    assert mean.bound == pytest.approx(clopper_pearson(model, *FRESH))
    assert mean.bound < prior.bound

    for predictor in ("prior", "mean"):
        with pytest.raises(kpb.CertificationError, match="the prior saw"):
            kpb.holdout_bound(model, *PRIOR, predictor=predictor)
    with pytest.raises(kpb.CertificationError, match="trained or certified on"):
        kpb.holdout_bound(model, *TRAINING, predictor="mean")
    certify(model, *FRESH)
    with pytest.raises(kpb.CertificationError, match="trained or certified on"):
        kpb.holdout_bound(model, *FRESH, predictor="mean")


@pytest.mark.backend
def test_rows_of_a_training_dataset_must_be_declared():
    dataset = tf.data.Dataset.from_tensor_slices(TRAINING).batch(100)
    model = compiled(untrained(), 100)
    model.fit(dataset, verbose=0)
    with pytest.raises(kpb.CertificationError, match="trained_on="):
        kpb.holdout_bound(model, *FRESH, predictor="mean")
    with pytest.raises(kpb.CertificationError, match="are in `trained_on`"):
        kpb.holdout_bound(model, *TRAINING, predictor="mean", trained_on=dataset)
    assert kpb.holdout_bound(model, *FRESH, predictor="mean", trained_on=dataset).n == 100


def test_groups_get_the_bound_for_losses_between_zero_and_one():
    network, (x, y) = mlp(), FRESH
    certificate = kpb.holdout_bound(network, x, y, groups=np.arange(100) // 4)
    risks = np.reshape(np.argmax(network(x), -1) != y, (25, 4)).mean(axis=1)
    assert (certificate.n, certificate.method) == (25, "gaffke")
    means = np.random.default_rng(0).dirichlet(np.ones(26), 10**5) @ [*risks, 1]
    assert certificate.bound == pytest.approx(np.quantile(means, 0.95), abs=2e-3)
    assert "Vlassis and Thomas" in str(certificate)
    assert kpb.verify(certificate, network, x, y, groups=np.arange(100) // 4)
    even = {repr(certificate.empirical_risk): 25}
    assert not kpb.verify(dataclasses.replace(certificate, loss_counts=even))


@pytest.mark.backend
@pytest.mark.slow
def test_training_rows_stay_stale_after_export_or_set_weights():
    model = compiled(untrained(), 100)
    model.fit(*TRAINING, verbose=0)
    shipped = kpb.export(model, certify(model, *TRAINING, predictor="draw"))
    with pytest.raises(kpb.CertificationError, match="trained or certified on"):
        kpb.holdout_bound(shipped, *TRAINING)
    assert kpb.holdout_bound(shipped, *FRESH).n == 100
    twin = compiled(untrained(), 100)
    twin.set_weights(model.get_weights())
    with pytest.raises(kpb.CertificationError, match="trained_on="):
        kpb.holdout_bound(twin, *TRAINING, predictor="mean")


def test_no_hold_out_bound_is_issued_on_rows_that_the_posterior_may_have_learnt():
    model = compiled(untrained(), 100)
    model.fit(*TRAINING, verbose=0)
    posterior, declared = open_predictor(model), Declared()
    sample = read_sample(posterior, Given.of(*TRAINING), Reading(), declared, Role.PAC_BAYES)
    with pytest.raises(kpb.CertificationError, match="has left the prior"):
        held_out_method(MEAN, check(posterior, sample, declared, Role.PAC_BAYES))
