"""Which predictor's metrics are bounded, and by which theorem."""

from collections.abc import Sequence
from typing import NamedTuple

import keras

from keras_pacbayes._support import validate
from keras_pacbayes.auditing.freshness import Role
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.models.any_model import is_at_its_prior
from keras_pacbayes.models.artefacts.base import Artefact
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.predictors.base import Predictor
from keras_pacbayes.predictors.fixed import Mean, OneDraw
from keras_pacbayes.predictors.gibbs import Gibbs, predictor_of
from keras_pacbayes.proofs.metrics import events, theorems
from keras_pacbayes.proofs.metrics.table import metric_named

_PREDICTORS: dict[str, type[Predictor]] = {kind.name: kind for kind in (Gibbs, OneDraw, Mean)}
_MOST_PASSES = 100


class Route(NamedTuple):
    """`is_held_out`: whether the predictor owes nothing to the rows."""

    predictor: type[Predictor]
    role: Role
    is_held_out: bool

    @classmethod
    def of(cls, model: keras.Model, name: str | None) -> "Route":
        if not isinstance(model, StochasticModel):
            if name is not None:
                raise ValueError("`predictor` is for a stochastic model. Leave it out.")
            return cls(type(predictor_of(model)), Role.HELD_OUT, True)
        if name is None:
            kind = _PREDICTORS.get(model.record.facts.predictor, Gibbs)
        else:
            kind = _PREDICTORS[validate.choice("predictor", name, _PREDICTORS)]
        if is_at_its_prior(model):
            return cls(kind, Role.PAC_BAYES, True)
        return cls(kind, Role.HELD_OUT, True) if kind is Mean else cls(kind, Role.PAC_BAYES, False)

    def theorem(
        self, model: keras.Model, rows: Rows, metrics: Sequence[str]
    ) -> type[theorems.Theorem]:
        """The one that covers all of `metrics`, or a refusal."""
        kind: type[theorems.Theorem]
        if self.is_held_out:
            kind = theorems.HeldOutGroups if rows.unit == "group" else theorems.HeldOutExamples
        elif rows.unit == "group":
            raise CertificationError(
                "With `groups`, metrics have no bound for a posterior that trained on the rows. "
                'Pass groups that are new to the model, with `predictor="mean"`.'
            )
        else:
            kind = theorems.TrainedGibbs if self.predictor is Gibbs else theorems.TrainedDraw
        for name in metrics:
            counted = metric_named(name).events
            if kind.not_covered.intersection(counted):
                raise CertificationError(f"The metric {name!r} cannot be certified. {kind.remedy}")
            gives_classes = isinstance(model, Artefact) and not model.has_scores
            if gives_classes and events.NEED_SCORES.intersection(counted):
                raise ValueError(
                    f"The metric {name!r} needs scores, and only predicted classes were given. "
                    "Give probabilities, as `predict_proba` does."
                )
        return kind

    def prepare(self, meter: Meter) -> tuple[Predictor, dict[str, float], float | None]:
        """The predictor, and the terms and the KL that its result records."""
        model = meter.model
        if self.predictor is OneDraw:
            seed = model.record.facts.draw_seed if self.is_held_out else ""
            draw = OneDraw.of(model, {"draw_seed": seed}) if seed else meter.one_draw()
            return draw, {"log_priors": model.log_priors(), "log_ratio": draw.drawn.log_ratio}, None
        if self.predictor is not Gibbs:
            return predictor_of(model, self.predictor), {}, None
        passes = 1  # An exact bound allows no more, and whole weights for each row are costly.
        if not self.is_held_out and (draws := meter.monte_carlo()).per_example:
            passes = min(draws.passes, _MOST_PASSES)
        return Gibbs(model), {"log_priors": model.log_priors(), "passes": passes}, model.kl()
