"""What is particular to the PyTorch back end."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import certify, compiled, mlp, on_torch, untrained
from support_numpy import blobs

import keras_pacbayes as kpb
from keras_pacbayes.backend import backend, keras_private

pytestmark = [pytest.mark.backend, pytest.mark.skipif(not on_torch, reason="needs PyTorch")]

X, Y = blobs(64)


def test_a_module_is_refused_and_a_function_shows_that_it_predicts_in_training_mode():
    from torch import nn

    class Net(keras.Model):
        def __init__(self, rate):
            super().__init__()
            self.body, self.head = nn.Sequential(nn.Linear(4, 8), nn.Dropout(rate)), layers.Dense(3)

        def call(self, x):  # Without `training`, Keras leaves the dropout on.
            return self.head(self.body(x))

    (noisy := Net(0.7))(X)
    for door in (
        lambda: kpb.make_stochastic(noisy, prior_source="pretrained", layers=noisy.head),
        lambda: kpb.fit_and_certify(noisy, X, Y, "untrained"),
        lambda: kpb.holdout_bound(noisy, X, Y),
        lambda: kpb.SelectiveClassifier(noisy),
        lambda: kpb.layers.Stochastic(noisy.body)(X),
    ):
        with pytest.raises(ValueError, match="is a PyTorch module"):
            door()
    with pytest.raises(kpb.CertificationError, match="inference mode"):
        kpb.holdout_bound(lambda x: noisy.predict_on_batch(x), X, Y)
    steady = Net(0.0)
    assert kpb.holdout_bound(lambda x: steady.predict_on_batch(x), X, Y).n == 64


def test_a_layer_may_change_its_input_in_place():
    def halved(x):
        x /= 2
        return x

    model = compiled(untrained(mlp(layers.Lambda(halved))), 64)
    model.fit(X.copy(), Y, verbose=0)
    assert model.kl() > 0


@pytest.mark.parametrize("by_hand", [False, True])
def test_no_gradient_is_carried_into_the_next_step(by_hand):
    model = keras.Sequential([keras.Input((4,)), kpb.layers.Dense(3)]) if by_hand else untrained()
    compiled(model, 64).fit(X, Y, verbose=0)
    assert all(variable.value.grad is not None for variable in model.trainable_variables)
    assert {id(v.value) for v in model.trainable_variables} <= set(map(id, model.parameters()))
    model.zero_grad()
    assert all(variable.value.grad is None for variable in model.trainable_variables)


def test_keras_turns_compiling_off():
    with pytest.warns(UserWarning, match="doesn't support `jit_compile=True`"):
        assert not compiled(untrained(), 64, jit_compile=True).jit_compile


def test_keys_that_agree_in_one_word_give_other_noise():
    keys = [ops.array(words, "int32") for words in ([1, 2], [1, 3], [4, 2], [2, 1])]
    assert len(np.unique([backend.normal(key, (3,)).numpy() for key in keys])) == 12


def test_the_device_is_read_from_keras():
    with keras.device("meta"):
        assert keras_private.torch_device() == "meta"


def test_rows_may_be_tensors_or_a_data_loader():
    import torch

    x, y = torch.tensor(X, requires_grad=True), torch.tensor(Y)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x.detach(), y), 16)
    model = compiled(untrained(), 64)
    model.fit(loader, verbose=0)
    expected = certify(model, X, Y, predictor="draw", seed=1)
    for rows in ((x, y), (loader,)):
        assert certify(model, *rows, predictor="draw", seed=1).bound == expected.bound
    net = mlp()
    assert kpb.fit_and_certify(net, loader, None, "untrained", epochs=1, verbose=False)[1].n < 64


def test_rows_of_bfloat16_are_read_exactly():
    import torch

    x = torch.tensor(X).bfloat16()
    model = untrained()
    expected = certify(model, x.float().numpy(), Y, predictor="draw", seed=1)
    assert certify(model, x, Y, predictor="draw", seed=1).bound == expected.bound


def test_a_loader_that_resamples_or_augments_is_refused():
    from torch import randn_like, tensor
    from torch.utils import data

    def noisy(rows):
        x, y = data.default_collate(rows)
        return x + randn_like(x), y

    rows = data.TensorDataset(tensor(X), tensor(Y))
    for options in ({"sampler": data.RandomSampler(rows, True)}, {"collate_fn": noisy}):
        with pytest.raises(kpb.CertificationError, match="pass"):
            certify(untrained(), data.DataLoader(rows, 16, **options))
