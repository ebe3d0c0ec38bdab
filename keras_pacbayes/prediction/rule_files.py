"""How a rule for abstaining is stored, in a file of its own or in a monitor's."""

import dataclasses
from typing import Any

import keras

from keras_pacbayes._support import documents, storage
from keras_pacbayes._support.documents import Finite
from keras_pacbayes.certificates import migrations
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.binding.loss_record import LossConfig, recorded_loss
from keras_pacbayes.models.any_model import history_of, network_of
from keras_pacbayes.models.digests import weights_digest
from keras_pacbayes.models.hub.preprocessor_digest import with_preprocessor
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network.signature import SAME_LAYERS, has_signature
from keras_pacbayes.prediction import markov
from keras_pacbayes.prediction.guarantee import Guarantee, counting


@dataclasses.dataclass(frozen=True)
class StoredRule:
    """`seed` is the one that `exact_draw` takes, not the user's."""

    score: str
    draws: int
    threshold: float
    seed: int | None
    loss_config: LossConfig
    model_digest: str
    signature: list[Finite]
    columns: list[str]


def content_of(rule: StoredRule, guarantee: Guarantee | None) -> dict[str, Any]:
    proved = None if guarantee is None else dataclasses.asdict(guarantee)
    return {"rule": dataclasses.asdict(rule), "guarantee": proved}


def read_content(
    content: dict[str, Any], version: int, path: storage.FilePath, model: keras.Model
) -> tuple[StoredRule, Guarantee | None]:
    rule, proved = migrations.rule(content.get("rule"), version), content.get("guarantee")
    stored = documents.checked_record(StoredRule, rule, path)
    if version == 1 and isinstance(proved, dict):
        recorded_loss(stored.loss_config)  # Refuses one that is damaged.
        counted = counting(model, stored.loss_config, proved.get("method") == markov.METHOD)
        proved = migrations.guarantee_of_format_1(proved, history_of(model).prior_rows, counted)
    if proved is None:
        return stored, None
    return stored, documents.checked_record(Guarantee, proved, path)


def check_made_for(rule: StoredRule, model: keras.Model, digest: str) -> None:
    """`digest` is that of `model`. Format 1 took a plain model's before saving, not after."""
    is_same = rule.model_digest == digest or (
        not isinstance(model, StochasticModel)
        and rule.model_digest == with_preprocessor(weights_digest(model), model)
    )
    if not is_same:
        raise CertificationError(
            "This file was made for other weights than `model` has. Pass the model that it was "
            "made with, or calibrate again."
        )
    if not has_signature(network_of(model), rule.signature):
        raise CertificationError(f"`model` has the right weights in other layers. {SAME_LAYERS}")
