"""Certifies the root mean squared error of a regressor on California's house values, in dollars.

python examples/housing.py                      # through scikit-learn
python examples/housing.py --data housing.csv
"""

import re
from pathlib import Path

import keras
import numpy as np
from helpers import runs
from helpers.tables import read_table
from keras import layers
from sklearn import compose, datasets, impute, pipeline, preprocessing

import keras_pacbayes as kpb

SETTINGS = {"prior_epochs": 60, "epochs": 2}

# The census reports every higher value as this one, so the range is known without the rows.
HIGHEST_VALUE = 500_001

_NUMBERS = (
    "longitude",
    "latitude",
    "housing_median_age",
    "median_income",
    "households",
    "total_rooms",
    "total_bedrooms",
    "population",
)
_TEXT, _TARGET = "ocean_proximity", "median_house_value"
_BLANKS = ("", "na", "n/a", "#n/a", "nan", "null", "none")
_BATCH_SIZE = 128


def load_housing(path: Path | None) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each district's numbers, with NaN for blanks, and its place; then the values in dollars."""
    if path is None:
        x, y = datasets.fetch_california_housing(return_X_y=True)
        income, age, rooms, bedrooms, people, occupancy, latitude, longitude = x.T
        homes = people / occupancy
        columns = [longitude, latitude, age, income, homes, rooms * homes, bedrooms * homes, people]
        return {"numbers": np.stack(columns, 1), "place": np.full(len(y), "")}, np.round(y * 1e5)
    table = read_table(path, [*_NUMBERS, _TEXT, _TARGET])

    def number(column: str, line: int, cell: str) -> float:
        cell = cell.replace("\N{MINUS SIGN}", "-")
        if cell.casefold() in _BLANKS and column != _TARGET:
            return np.nan
        if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", cell):
            raise ValueError(
                f"{path}, line {line}: {column} is {cell!r}. Write plain numbers with a decimal "
                "point, and no units or thousands separators."
            )
        if column == _TARGET and float(cell) > HIGHEST_VALUE:
            raise ValueError(
                f"{path}, line {line}: {column} is {cell}, above the census's cap of "
                f"{HIGHEST_VALUE:,}. If the line is a total, remove it."
            )
        return float(cell)

    *numbers, y = (
        [number(name, *pair) for pair in zip(table.lines, table.columns[name], strict=True)]
        for name in (*_NUMBERS, _TARGET)
    )
    places = [" ".join(cell.upper().split()) for cell in table.columns[_TEXT]]
    return {"numbers": np.array(numbers).T, "place": np.array(places)}, np.array(y)


def table_of(x: dict[str, np.ndarray]) -> np.ndarray:
    """Counts become logs of counts per household. Nothing here depends on other rows."""
    position_and_age, sizes = x["numbers"][:, :3], np.log(np.maximum(x["numbers"][:, 3:], 0.1))
    sizes[:, 2:] -= sizes[:, 1:2]
    return np.column_stack([position_and_age.astype(object), sizes, x["place"].astype(object)])


def main(argv: list[str] | None = None) -> kpb.Certificate:
    options = runs.start(runs.parser(__doc__, "housing", SETTINGS).parse_args(argv), SETTINGS)
    districts, values = load_housing(options.data)
    rows, test = kpb.split(districts, values, prior_fraction=0.85, seed=options.seed)
    prior_rows, rows = kpb.split(rows[0], rows[1], prior_fraction=0.55, seed=options.seed)

    # Medians, means and categories are part of the prior, so only its rows may shape them.
    numeric = pipeline.make_pipeline(
        impute.SimpleImputer(strategy="median"), preprocessing.StandardScaler()
    )
    one_hot = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    encoder = compose.make_column_transformer((numeric, slice(0, -1)), (one_hot, [-1]))
    encoder.fit(table_of(prior_rows[0]))
    (x0, y0), (x, y), (x_test, y_test) = (
        (encoder.transform(table_of(a)).astype("float32"), b) for a, b in (prior_rows, rows, test)
    )

    hidden = [layers.Dense(128, "gelu") for _ in range(3)]
    dollars = layers.Rescaling(100_000, offset=200_000)
    network = keras.Sequential([keras.Input(x.shape[1:]), *hidden, layers.Dense(1), dollars])
    rate = runs.cosine(5e-3, options.prior_epochs * len(y0) / _BATCH_SIZE)
    network.compile(keras.optimizers.AdamW(rate, weight_decay=0.05), keras.losses.Huber(100_000))
    runs.fit(network, "prior", options.out, x0, y0, _BATCH_SIZE, options.prior_epochs)

    model, loss = (
        kpb.make_stochastic(network, prior_data=(x0, y0)),
        kpb.losses.SquaredError(0, HIGHEST_VALUE),
    )
    model.compile(
        "adam", kpb.PacBayesLoss(model, len(y), "chernoff", loss=loss, delta=options.delta)
    )
    runs.fit(model, "posterior", options.out, x, y, _BATCH_SIZE, options.epochs)

    certificate = kpb.certify(model, x, y, delta=options.delta, method="chernoff", loss=loss)
    runs.publish(certificate, options.out / "certificate.json")
    rival = kpb.certify(model, x, y, delta=options.delta, loss=loss)
    predicted = np.clip(kpb.sample_predictions(model, x_test, 32, seed=0)[..., 0], 0, HIGHEST_VALUE)
    measured = {
        "Certified RMSE": np.sqrt(certificate.bound),
        "The same by PAC-Bayes-kl, for comparison": np.sqrt(rival.bound),
        "Held-out RMSE": np.sqrt(np.mean(np.square(predicted - y_test))),
    }
    runs.finish(certificate, options.out, measured)
    return certificate


if __name__ == "__main__":
    runs.script(main)
