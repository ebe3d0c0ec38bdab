import keras
import numpy as np
import pytest
from keras import layers
from support import certify, compiled, mlp, move_posterior, untrained
from support_numpy import blobs, run_python

import keras_pacbayes as kpb


@pytest.fixture(scope="module")
def trained():
    keras.utils.set_random_seed(0)
    hidden = [
        layer
        for _ in range(6)
        for layer in (layers.Dense(16, "relu"), layers.BatchNormalization(momentum=0.8))
    ]
    network = mlp(*hidden)
    network.compile(keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(True))
    network.fit(*blobs(400), batch_size=50, epochs=8, verbose=0)
    return network


def two_layers():
    return mlp(layers.Dense(25, name="hidden"), layers.LayerNormalization(name="norm"))


@pytest.mark.backend
@pytest.mark.slow
def test_conversion_keeps_accuracy_and_leaves_the_original_alone(trained):
    before = trained.get_weights()
    model = kpb.make_stochastic(trained, prior_data=blobs(400))
    x, y = blobs(500, seed=1)
    plain_error = np.mean(np.asarray(trained(x)).argmax(-1) != y)
    certificate = certify(model, x, y)
    assert certificate.kl == 0
    assert certificate.empirical_risk < plain_error + 0.01 < 0.1

    frozen = model.network.get_weights()
    compiled(model, 500).fit(x, y, batch_size=250, verbose=0)
    assert model.kl() > 0
    for network, weights in ((trained, before), (model.network, frozen)):
        assert all(map(np.array_equal, network.get_weights(), weights))
    assert len(trained.trainable_weights) == 26


@pytest.mark.backend
def test_a_fitted_model_cannot_be_declared_untrained(trained):
    with pytest.raises(kpb.CertificationError, match="optimizer steps"):
        untrained(trained)
    copy = keras.models.clone_model(trained)
    untrained(copy)
    copy.set_weights(trained.get_weights())
    with pytest.raises(kpb.CertificationError, match="no longer match their initialisers"):
        untrained(copy)


def test_an_adapted_model_cannot_be_declared_untrained():
    bins = layers.Discretization(num_bins=4)
    bins.adapt(blobs()[0])
    with pytest.raises(kpb.CertificationError, match="prior_data"):
        untrained(mlp(bins))


@pytest.mark.parametrize(
    ("selector", "paths"),
    [
        (None, ["hidden", "norm", "head"]),
        ("head", ["head"]),
        (layers.Dense, ["hidden", "head"]),
        (["norm", "head"], ["norm", "head"]),
        (lambda layer: layer.name != "head", ["hidden", "norm"]),
    ],
)
def test_choosing_layers(selector, paths):
    model = untrained(two_layers(), layers=selector)
    assert [each.layer_path for each in model.distributions] == paths
    learnt_scales = len(set(paths) - {"norm"})
    assert len(model.trainable_variables) == 4 * len(paths) + learnt_scales + 2


def test_frozen_layers_stay_deterministic():
    network = two_layers()
    network.get_layer("hidden").trainable = False
    assert [each.layer_path for each in untrained(network).distributions] == ["norm", "head"]


def test_prior_scales():
    network = two_layers()

    def scales(**options):
        return [
            e.prior_scale for e in untrained(network, layers=layers.Dense, **options).distributions
        ]

    size = [
        np.sqrt(np.mean(np.append(*network.get_layer(n).get_weights()) ** 2))
        for n in ("hidden", "head")
    ]
    assert scales(prior_scale=0.02) == pytest.approx([0.02, 0.02])
    assert scales(prior_scale={"hidden": 0.1, "head": 0.3}) == pytest.approx([0.1, 0.3])
    assert scales(prior_scale=1, scale_mode="fan_in") == pytest.approx([1 / 2, 1 / 5])
    assert scales(prior_scale=0.5, scale_mode="weight_size") == pytest.approx(np.array(size) / 2)


def test_summary_shows_state_size_and_kl():
    model = move_posterior(untrained(two_layers(), layers="head"))
    printed = []
    model.summary(print_fn=printed.append)
    rows = {line.split()[0]: line.split()[1:] for line in printed[0].splitlines()}
    assert rows["hidden"] == ["frozen", "0", "125"]
    assert rows["head"][:3] == ["normal", "78", "0"]
    assert rows["Total"] == ["78", "175", f"{model.kl():,.2f}"]


@pytest.mark.backend
@pytest.mark.slow
def test_dict_inputs_and_several_outputs():
    left, right = keras.Input((2,), name="left"), keras.Input((2,), name="right")
    shared = layers.Dense(8, "relu")
    joined = layers.Concatenate()([shared(left), shared(right)])
    outputs = {"kind": layers.Dense(3, "softmax")(joined), "first": layers.Dense(1)(joined)}
    model = untrained(keras.Model({"left": left, "right": right}, outputs))
    assert model.stochastic_size() == 24 + 51 + 17
    x, y = blobs(600)
    x, y = {"left": x[:, :2], "right": x[:, 2:]}, {"kind": y, "first": y == 0}
    compiled(model, 600).fit(x, y, batch_size=60, epochs=10, verbose=0)
    drawn = kpb.sample_predictions(model, x, draws=100, seed=0, batch_size=600)
    errors = {
        "kind": np.mean(drawn["kind"].argmax(-1) != y["kind"]),
        "first": np.mean((drawn["first"][..., 0] > 0) != y["first"]),
    }
    both = certify(model, x, y, passes=20).empirical_risk
    assert both == pytest.approx(np.mean([*errors.values()]), abs=0.02)
    assert both < 0.2
    one = certify(model, x, y, loss={"kind": "zero_one"}, passes=20)
    assert one.empirical_risk == pytest.approx(errors["kind"], abs=0.02)
    assert "'kind'" in one.quantity


def test_list_inputs():
    inputs = [keras.Input((2,)), keras.Input((2,))]
    model = untrained(keras.Model(inputs, layers.Dense(3)(layers.Concatenate()(inputs))))
    x, y = blobs(40)
    compiled(model, 40).fit([x[:, :2], x[:, 2:]], y, batch_size=40, verbose=0)
    assert certify(model, [x[:, :2], x[:, 2:]], y) == certify(model, (x[:, :2], x[:, 2:]), y)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Keras cannot rebuild")
def test_gpt2_backbone(tmp_path):
    import keras_hub

    backbone = keras_hub.models.GPT2Backbone(20, 1, 2, 8, 8, max_sequence_length=6)
    network = keras.Model(backbone.input, layers.Dense(2)(backbone(backbone.input)[:, -1]))
    model = untrained(network)
    assert model.stochastic_size() == network.count_params()
    tokens = np.random.default_rng(0).integers(20, size=(16, 6))
    x, y = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}, tokens[:, -1] % 2
    compiled(model, 16).fit(x, y, verbose=0)
    assert all(each.exact_kl() > 0 for each in model.distributions if "key" not in each.layer_path)
    model.save(tmp_path / "model.keras")
    assert certify(keras.saving.load_model(tmp_path / "model.keras"), x, y).kl == model.kl()


def test_a_model_that_cannot_be_copied_is_shared_with_a_warning():
    class Unsaveable(keras.Model):
        def __init__(self, head):
            super().__init__()
            self.head = head

        def call(self, x):
            return self.head(x)

        def get_config(self):
            return {}

    network = Unsaveable(layers.Dense(3))
    x, y = blobs(20)
    network(x)
    with pytest.warns(UserWarning, match="get_config"):
        model = untrained(network)
    assert certify(model, x, y).n == 20
    network.head.bias.assign([1, 0, 0])
    with pytest.raises(kpb.CertificationError, match="changed after"):
        certify(model, x, y)


def with_nan():
    network = mlp()
    network.layers[0].kernel.assign(np.full((4, 3), np.nan))
    return network


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (mlp, {"prior_source": None}, "pass `prior_data=`"),
        (mlp, {"prior_source": "scratch"}, "`prior_source` must be one of"),
        (mlp, {"prior_data": blobs()}, "contradicts"),
        (mlp, {"prior_source": None, "prior_data": blobs()[0]}, "`prior_data` must be"),
        (
            mlp,
            {"prior_source": None, "prior_data": blobs(features=5)},
            "cannot run on `prior_data`",
        ),
        (mlp, {"prior_scale": 0}, "`prior_scale` must be"),
        (mlp, {"prior_scale": {"tail": 0.1}}, "no stochastic layer"),
        (mlp, {"prior_scale_grid": []}, "`prior_scale_grid`"),
        (mlp, {"prior_candidates": 0}, "`prior_candidates`"),
        (mlp, {"distribution": "cauchy"}, "`distribution`"),
        (mlp, {"layers": "tail"}, "matches no layer"),
        (lambda: mlp(layers.ReLU()), {"layers": layers.ReLU}, "no stochastic layer"),
        (lambda: keras.Sequential([layers.Dense(2)]), {}, "has no weights"),
        (lambda: layers.Dense(2), {}, "must be a Keras 3 model"),
        (untrained, {}, "already"),
        (with_nan, {}, "NaN or infinite weights in 'head/kernel'"),
    ],
)
def test_bad_arguments(make, options, message):
    with pytest.raises(ValueError, match=message):
        kpb.make_stochastic(make(), **{"prior_source": "untrained", **options})


@pytest.mark.slow
def test_other_back_ends_get_a_clear_message():
    done = run_python("from keras_pacbayes import certify", check=False, KERAS_BACKEND="numpy")
    assert "Set KERAS_BACKEND=tensorflow" in done.stderr
