"""Each refusal, beside a legitimate twin that passes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from support import certify, compiled, mlp, tensorflow_only, untrained
from support_numpy import blobs

import keras_pacbayes as kpb
from keras_pacbayes.data.footprint import Counts

SEEN, FRESH = blobs(100), blobs(100, seed=1)


def refused(message):
    return pytest.raises(kpb.CertificationError, match=message)


def dataset(rows):
    return tf.data.Dataset.from_tensor_slices(rows)


@pytest.fixture(scope="module")
def learnt():
    keras.utils.set_random_seed(0)
    return kpb.make_stochastic(mlp(), prior_data=[blobs(10, seed=5), SEEN])


def partly_frozen():
    network = mlp(layers.Dense(4, name="body"), layers.BatchNormalization(name="norm"))
    return untrained(network, layers="head")


@pytest.mark.parametrize(
    ("path", "find"),
    [
        ("body/kernel", lambda model: model.network.get_layer("body").kernel),
        ("norm/moving_mean", lambda model: model.network.get_layer("norm").moving_mean),
        ("head/bias", lambda model: model.network.get_layer("head").bias),
        ("head/prior_scale", lambda model: model.distributions[0]._prior_scale),
    ],
)
def test_changed_weights(path, find):
    model = partly_frozen()
    variable = find(model)
    original = variable.numpy()
    variable.assign(original + 1e-6)
    for check in (lambda: kpb.audit(model), lambda: certify(model, *FRESH)):
        with refused(f"'{path}' changed after"):
            check()
    variable.assign(original)
    kpb.audit(model, *FRESH)


@tensorflow_only
def test_a_vocabulary_adapted_again():
    words = layers.TextVectorization(
        max_tokens=5, output_mode="count", pad_to_max_tokens=True, name="words"
    )
    words.adapt(["a b c"])
    network = keras.Sequential([keras.Input((), dtype="string"), words, layers.Dense(2)])
    model = kpb.make_stochastic(network, prior_source="pretrained", held_out=True)
    x, y = [f"a b {i}" for i in range(10)], [0] * 10
    assert certify(model, x, y, duplicates="natural").n == 10
    model.network.get_layer("words").adapt(x)
    with refused("words/vocabulary"):
        certify(model, x, y)


@pytest.mark.backend
def test_training_batch_norm_allows_estimates_only():
    network = mlp(layers.BatchNormalization(name="norm"))
    model = compiled(untrained(network, train_batch_norm=True), 100)
    model.fit(*FRESH, batch_size=100, verbose=0)
    assert model.network.get_layer("norm").moving_mean.numpy().any()
    assert np.isfinite(kpb.estimate(model, *FRESH).value)
    with refused(r"'norm'.*prior split.*GroupNormalization") as caught:
        certify(model, *FRESH)
    assert len(caught.value.problems) == 1


def test_all_problems_are_reported_at_once():
    model = kpb.make_stochastic(mlp(Centre(name="centre")), prior_data=SEEN)
    model.network.get_layer("head").bias.assign([1, 2, 3])
    model.distributions[0].trainable_variables[1].assign([np.nan, 0, 0])
    with refused("4 problems") as caught:
        certify(model, *SEEN)
    for text in ("NaN", "'head/bias' changed", "'centre'", "the prior saw"):
        assert sum(text in problem for problem in caught.value.problems) == 1


@pytest.mark.parametrize(
    "present",
    [
        lambda x, y: (x, y),
        lambda x, y: (x[::-1], (y + 1) % 3),
        lambda x, y: (x.astype("float64"), y),
        lambda x, y: (x.astype("float16"), y),
        lambda x, y: (x.tolist(), y.tolist()),
        lambda x, y: (dataset((x, y)).shuffle(100).batch(7), None),
        lambda x, y: (np.vstack([blobs(980, seed=2)[0], x[:20]]), np.arange(1000) % 3),
    ],
)
def test_rows_that_the_prior_saw(learnt, present):
    with refused("the prior saw"):
        kpb.audit(learnt, *present(*SEEN))
    kpb.audit(learnt, *present(*FRESH))


def test_one_shared_input_may_be_chance_and_is_left_out_in_case_it_is_not(learnt):
    x, y = (np.concatenate([new, old[:1]]) for new, old in zip(FRESH, SEEN, strict=True))
    assert certify(learnt, x, y).n == len(FRESH[1])
    with refused("the prior saw"):
        kpb.audit(learnt, x, y, duplicates="copies")


def test_prior_data_in_other_units_cannot_hide_an_overlap():
    model = kpb.make_stochastic(mlp(), prior_data=(SEEN[0] * 255, SEEN[1]))
    with refused("rescaled"):
        certify(model, *SEEN)


def test_a_group_on_both_sides():
    groups = np.arange(100) // 5
    model = kpb.make_stochastic(mlp(), prior_data=(*SEEN, groups))
    with refused("1 of the ids in `groups`"):
        certify(model, *FRESH, groups=(groups + 19).astype(str))
    with refused("Pass `groups=`"):
        certify(model, *FRESH)
    assert certify(model, *FRESH, groups=groups + 20).n == 20


class Batches(keras.utils.PyDataset):
    def __init__(self, jitter=0.0, length=10):
        super().__init__()
        self.jitter, self.length, self.generator = jitter, length, np.random.default_rng(0)

    @property
    def num_batches(self):
        return self.length

    def __getitem__(self, index):
        x, y = (part[index % 10 :: 10] for part in FRESH)
        return x + self.jitter * self.generator.random(), y


def endless_generator():
    def rows():
        while True:
            yield FRESH

    signature = (tf.TensorSpec((None, 4)), tf.TensorSpec((None,), tf.int64))
    return tf.data.Dataset.from_generator(rows, output_signature=signature)


@pytest.mark.parametrize(
    ("bad", "message", "twin"),
    [
        (lambda: dataset(FRESH).repeat(), "never ends", lambda: dataset(FRESH).repeat(1)),
        (
            lambda: dataset(FRESH).repeat().filter(lambda x, y: y < 5).batch(8),
            "never ends",
            lambda: dataset(FRESH).filter(lambda x, y: y < 5).batch(8),
        ),
        (endless_generator, "never ends", lambda: endless_generator().take(1)),
        (lambda: Batches(length=None), "never ends", Batches),
        (lambda: Batches(jitter=0.1), "different rows", Batches),
        (
            lambda: dataset(FRESH).map(lambda x, y: (x + tf.random.normal((4,)), y)),
            "different rows",
            lambda: dataset(FRESH).map(lambda x, y: (x + 1, y)),
        ),
        (
            lambda: dataset(FRESH).shuffle(100).batch(32, drop_remainder=True),
            "different rows",
            lambda: dataset(FRESH).shuffle(100).batch(25, drop_remainder=True),
        ),
    ],
)
def test_datasets_that_are_not_one_fixed_sample(learnt, bad, message, twin):
    with refused(message):
        certify(learnt, bad())
    assert certify(learnt, twin()).n == 100


class Centre(layers.Layer):
    def __init__(self, axis=0, **kwargs):
        super().__init__(**kwargs)
        self.axis = axis

    def call(self, x):
        return x - ops.mean(x, axis=self.axis, keepdims=True)


class Noisy(layers.Layer):
    def __init__(self, source, **kwargs):
        super().__init__(**kwargs)
        self.source, self.generator = source, keras.random.SeedGenerator(0)

    def call(self, x):
        seed = self.generator if self.source == "generator" else 3
        return x + keras.random.normal(ops.shape(x), seed=seed)


def normalised(training):
    inputs = keras.Input((4,))
    hidden = Forced(training, name="odd")(inputs)
    return keras.Model(inputs, layers.Dense(3, "softmax")(hidden))


class Forced(layers.Layer):
    def __init__(self, mode, **kwargs):
        super().__init__(**kwargs)
        self.mode, self.norm = mode, layers.BatchNormalization(name="norm")

    def build(self, shape):
        self.norm.build(shape)

    def call(self, x):
        return self.norm(x, training=self.mode)


def recurrent(stateful):
    reshape, cell = layers.Reshape((4, 1)), layers.GRU(2, stateful=stateful, name="odd")
    return keras.Sequential(
        [keras.Input((4,), 1 if stateful else None), reshape, cell, layers.Dense(3)]
    )


@pytest.mark.backend
@pytest.mark.parametrize(
    ("bad", "twin"),
    [
        (lambda: mlp(Centre(0, name="odd")), lambda: mlp(Centre(1))),
        (lambda: normalised(True), lambda: normalised(False)),
        (lambda: mlp(Noisy("integer", name="odd")), lambda: mlp(Noisy("generator"))),
    ],
)
def test_outputs_that_depend_on_batch_mates(bad, twin):
    model = untrained(bad())
    for check in (lambda: kpb.audit(model), lambda: certify(model, *FRESH)):
        with refused("layer 'odd.*rest of its batch"):
            check()
    with refused("rest of its batch"):
        kpb.holdout_bound(bad(), *FRESH)
    assert certify(untrained(twin()), *FRESH).n == 100


@pytest.mark.backend
def test_a_stateful_layer():
    with refused("'odd'.*stateful=True"):
        untrained(recurrent(True))
    kpb.audit(untrained(recurrent(False)), *FRESH)


@pytest.mark.backend
def test_trained_weights_copied_into_a_new_network():
    def network():
        return keras.Sequential([keras.Input((30,)), layers.Dense(10, use_bias=False)])

    rows = blobs(200, classes=10, features=30)
    kpb.audit(untrained(network()), *rows)
    disguised = network()
    disguised.set_weights([np.eye(30, 10)])
    with refused("far better than the same weights shuffled"):
        kpb.audit(untrained(disguised), *rows)


def test_too_few_independent_rows(learnt):
    x, y = (np.repeat(part[:7], 20, axis=0) for part in FRESH)
    with refused("count as 7"):
        certify(learnt, x, y, duplicates="copies")
    assert certify(learnt, *(part[:8] for part in FRESH)).n == 8


def test_copies_do_not_fool_a_memorising_prior():
    generator = np.random.default_rng(0)
    x, y = np.eye(200, dtype="float32"), generator.integers(2, size=200)
    x, y = np.repeat(x, 5, axis=0), np.repeat(y, 5)

    def memoriser(rows):
        network = mlp(classes=1, features=200)
        network.set_weights([(rows[0].T @ (2 * rows[1] - 1))[:, None], np.zeros(1)])
        return kpb.make_stochastic(network, prior_data=rows, prior_scale=1e-3)

    naive = generator.random(1000) < 0.6
    with refused("Only 2 of the 404 rows"):
        certify(memoriser((x[naive], y[naive])), x[~naive], y[~naive])
    prior_rows, rows = kpb.split(x, y, prior_fraction=0.6, duplicates="copies")
    certificate = certify(memoriser(prior_rows), *rows, duplicates="copies")
    assert certificate.n == 80
    assert certificate.bound > 0.5
    assert any("count once" in text for text in certificate.assumptions)


def test_natural_repeats_need_attesting():
    generator = np.random.default_rng(0)
    x, y = generator.integers(2, size=(1000, 4)), generator.integers(3, size=1000)
    prior_rows, rows = kpb.split(x, y, duplicates="natural")
    model = kpb.make_stochastic(mlp(), prior_data=prior_rows)
    with refused('duplicates="natural"'):
        certify(model, *rows)
    certificate = certify(model, *rows, duplicates="natural")
    assert certificate.n == 500
    assert any("as the user declares" in text for text in certificate.assumptions)
    with refused("more than natural repeats"):
        certify(model, *prior_rows, duplicates="natural")


def test_attesting_natural_repeats_does_not_excuse_a_leak(learnt):
    x, y = blobs(2000, seed=3)
    model = kpb.make_stochastic(mlp(), prior_data=(x[:1500], y[:1500]))
    with refused("more than natural repeats"):
        kpb.audit(model, x[1000:], y[1000:], duplicates="natural")
    kpb.audit(model, x[1500:], y[1500:], duplicates="natural")


@pytest.mark.parametrize(
    "altered",
    [
        lambda x: np.nextafter(x, np.float32(9)),
        lambda x: x.round(6),
        lambda x: np.asarray(tf.cast(x, "bfloat16")),
    ],
)
def test_rounding_does_not_hide_the_priors_rows(altered):
    x, y = blobs(600)
    model = kpb.make_stochastic(mlp(), prior_data=(x[:300], y[:300]))
    with pytest.raises(kpb.CertificationError, match="the prior saw"):
        kpb.audit(model, altered(x[200:500]), y[200:500])
    kpb.audit(model, altered(x[300:]), y[300:])


def test_rows_that_meet_by_chance_after_rounding_are_no_leak():
    x, y = blobs(4000, features=1)
    model = kpb.make_stochastic(mlp(features=1), prior_data=(x[:2000], y[:2000]))
    kpb.audit(model, x[2000:], y[2000:])


def test_natural_repeats_do_not_excuse_a_partial_leak():
    x, y = blobs(600)
    model = kpb.make_stochastic(mlp(), prior_data=(x[:300], y[:300]))
    with pytest.raises(kpb.CertificationError, match="natural repeats would give"):
        kpb.audit(model, x[270:570], y[270:570], duplicates="natural")


def table(rows, inputs, seed):
    codes = np.random.default_rng(seed).integers(inputs, size=rows)
    return (codes[:, None] // [1, 10, 100, 1000] % 10).astype("float32"), codes % 3


@pytest.mark.parametrize("inputs", [300, 1400])
def test_all_rows_in_place_of_one_side_are_noticed_among_natural_repeats(inputs):
    for seed in range(3):
        x, y = table(4000, inputs, seed)
        parts = [(x[:1600], y[:1600]), (x[1600:2000], y[1600:2000])]
        model = kpb.make_stochastic(mlp(), prior_data=parts)
        kpb.audit(model, x[2000:], y[2000:], duplicates="natural")
        for leak in (slice(4000), slice(1999)):
            with pytest.raises(kpb.CertificationError, match="the prior saw"):
                kpb.audit(model, x[leak], y[leak], duplicates="natural")


def test_honest_natural_repeats_are_not_taken_for_a_leak():
    generator = np.random.default_rng(0)
    for _ in range(1000):
        sizes = generator.choice([8, 30, 300, 3000], 2)
        weights = generator.dirichlet(np.full(generator.choice([3, 40, 1000, 9000]), 0.5))
        before, now = (generator.choice(len(weights), size, p=weights) for size in sizes)
        assert not Counts.of(*np.unique(before, return_counts=True), now).are_too_alike()


def test_an_exported_model_passes_its_rows_on_to_a_new_prior():
    (x, y), model = blobs(), untrained()
    shipped = kpb.export(model, certify(model, x, y, predictor="draw"))
    with pytest.raises(kpb.CertificationError, match="the prior saw"):
        kpb.audit(kpb.make_stochastic(shipped, prior_source="pretrained"), x, y)
