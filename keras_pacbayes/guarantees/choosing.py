"""`choose_model`."""

from collections.abc import Mapping
from typing import Any

from keras_pacbayes import _checks as checks
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.metrics import table
from keras_pacbayes.certificates.metrics.result import CertifiedMetrics
from keras_pacbayes.errors import naming
from keras_pacbayes.guarantees.holdout import holdout_bound
from keras_pacbayes.guarantees.metrics import certify_metrics


def choose_model(
    models: Any,
    x: Any,
    y: Any = None,
    *,
    metric: str | None = None,
    held_out: bool = False,
    attempts: int = 1,
    **options: Any,
) -> tuple[Any, Certificate | CertifiedMetrics]:
    """Picks the model with the best bound on held-out rows, and pays for the choice.

    Args:
        models: a list, or a dict by name. All were fixed without these rows.
        x: rows that none of them has seen.
        y: their labels.
        metric: one of `certify_metrics` to choose by. A model that meets `require` then comes
            before any that does not. By default the choice is by the bound of `holdout_bound`.
        held_out: as for `certify_metrics`.
        attempts: how many such calls you may choose among.
        **options: those of `holdout_bound`, or with `metric` those of `certify_metrics`.

    Returns:
        The chosen model's name or position, and its certificate or metrics.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(500, 2))
    >>> models = {"first": lambda rows: rows[:, 0] > 0, "second": lambda rows: rows[:, 1] > 0}
    >>> choose_model(models, x, x[:, 1] > 0, held_out=True)[0]
    'second'
    """
    if not (isinstance(models, Mapping | list | tuple) and models):
        raise ValueError("`models` must be a list or a dict, with at least one model.")
    named = models if isinstance(models, Mapping) else dict(enumerate(models))
    options |= {"held_out": held_out, "attempts": len(named) * checks.integer("attempts", attempts)}
    results: dict[Any, Certificate | CertifiedMetrics] = {}
    for name, model in named.items():
        with naming(f"models[{name!r}]"):
            if metric is None:
                results[name] = holdout_bound(model, x, y, **options)
            else:
                results[name] = certify_metrics(model, x, y, metric, **options)

    def badness(name: Any) -> tuple[bool, float]:
        if isinstance(result := results[name], Certificate):
            return False, result.bound
        sign = 1 if table.metric_named(str(metric)).is_upper else -1
        return not all(result.requirements.values()), sign * result[metric].bound

    best = min(results, key=badness)
    return best, results[best]
