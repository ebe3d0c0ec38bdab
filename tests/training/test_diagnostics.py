import io

import numpy as np
import pytest
from scipy import stats
from sklearn.calibration import calibration_curve
from support import compiled, untrained
from support_numpy import blobs

from keras_pacbayes import diagnostics
from keras_pacbayes.callbacks import BoundMonitor
from keras_pacbayes.models.scorer import Predictions


def predicting_one(risk, unmasked=None):
    risk = np.asarray(risk, float)
    unmasked = np.ones(risk.shape, bool) if unmasked is None else np.array(unmasked)
    probabilities = np.stack([risk, 1 - risk], axis=-1)
    return Predictions(np.ones(risk.shape, int), risk, risk > 1, probabilities, unmasked)


def test_auroc_is_the_mann_whitney_statistic():
    clean, other = np.random.default_rng(0).integers(5, size=(2, 50)) / [[10], [7]]
    expected = stats.mannwhitneyu(other, clean).statistic / 2500
    found = diagnostics.detection_auroc(predicting_one(clean), predicting_one(other))
    assert found == pytest.approx(expected)


def test_calibration_error_and_the_reliability_diagram():
    generator = np.random.default_rng(0)
    risk = generator.random(2000) / 2
    y = generator.random(2000) > 1.5 * risk
    accuracy, confidence = calibration_curve(y, 1 - risk, n_bins=10)
    shares = np.histogram(1 - risk, 5, (0.5, 1))[0] / 2000
    found = diagnostics.calibration_error(predicting_one(risk), y, bins=10)
    assert found == pytest.approx(shares @ np.abs(accuracy - confidence))
    line = diagnostics.plot_reliability(predicting_one(risk), y, bins=10).axes[0].lines[1]
    np.testing.assert_allclose(line.get_data(), [confidence, accuracy])


def test_risk_coverage_keeps_ties_together_and_skips_what_does_not_count():
    predictions = predicting_one(
        [[0.1, 0.1, 0.3], [0.2, 0.0, 0.0]], np.True_ == [[1, 1, 1], [1, 1, 0]]
    )
    y = [[1, 0, 0], [1, 9, 0]]
    coverage, error = diagnostics.risk_coverage(predictions, y, ignore_label=9)
    np.testing.assert_allclose(coverage, [0.5, 0.75, 1])
    np.testing.assert_allclose(error, [1 / 2, 1 / 3, 1 / 2])
    line = diagnostics.plot_risk_coverage(predictions, y, ignore_label=9).axes[0].lines[0]
    np.testing.assert_allclose(line.get_data(), [coverage, error])
    with pytest.raises(ValueError, match="2 predictions"):
        diagnostics.risk_coverage(predictions, [1, 0, 1])


def test_names_in_a_legend_stay_text():
    name = r"_$\broken$"
    figure = diagnostics.plot_risk_distributions(
        predicting_one([0, 0]), {name: predicting_one([0.3, 0.4])}
    )
    figure.savefig(io.BytesIO())
    assert figure.axes[0].get_legend().get_texts()[1].get_text() == f"{name}, AUROC 1.000"
    assert [patch.get_data().values.sum() for patch in figure.axes[0].patches] == [1, 1]


@pytest.mark.slow
def test_training_is_plotted_from_the_history_or_the_latest_logs(tmp_path):
    model = compiled(untrained(), 200)
    for epochs in (3, 2):
        history = model.fit(*blobs(), epochs=epochs, callbacks=[BoundMonitor(tmp_path)], verbose=0)
    for source in (history, tmp_path):
        kl = diagnostics.plot_training(source).axes[1].lines[0].get_ydata()
        np.testing.assert_allclose(kl, history.history["kl"], rtol=1e-6)
    with pytest.raises(ValueError, match="BoundMonitor"):
        diagnostics.plot_training(tmp_path / "nowhere")
