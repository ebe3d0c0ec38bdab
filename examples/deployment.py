"""From a certificate to deployment: export, abstention, drift, detection and a report.

python examples/mnist.py --out runs/mnist
python examples/from_scratch.py --out runs/cifar
python examples/deployment.py --mnist-run runs/mnist --cifar-run runs/cifar
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from helpers import runs
from helpers.image_data import as_arrays, load_arrays
from helpers.mnist_setup import load_mnist
from matplotlib.figure import Figure
from scipy import ndimage

import keras_pacbayes as kpb
from keras_pacbayes import diagnostics

DELTA = 0.035


def digits(options: runs.Options) -> None:
    model = keras.saving.load_model(options.mnist_run / "model.keras")
    train, test = load_mnist(options.data and options.data / "mnist.npz", options.tfds_dir)
    _, (x, y) = kpb.split(*train, prior_fraction=0.7, seed=options.seed)
    (x_held, y_held), (x_new, y_new) = kpb.split(*test, prior_fraction=0.4, seed=options.seed)

    # The draw is what we ship, and that was decided beforehand. The others are for comparison.
    certificates = {
        "draw": kpb.certify(model, x, y, delta=DELTA, predictor="draw"),
        "gibbs": kpb.certify(model, x, y, delta=DELTA),
        "mean": kpb.certify(model, x, y, delta=DELTA, predictor="mean", unlabelled=x_held),
        "vote": kpb.certify(model, x, y, delta=DELTA, predictor="vote"),
    }
    for name, certificate in certificates.items():
        print(f"Certificate for the {name} predictor: {certificate.bound:.4%}")
    shipped = kpb.export(model, certificates["draw"])
    shipped.save(options.out / "certified.keras")
    certificates["draw"].save(options.out / "certificate.json")
    error = np.mean(np.argmax(shipped(x_new), -1) != y_new)
    print(f"The exported draw's error on {len(y_new):,} new digits: {error:.3%}")

    careful = kpb.SelectiveClassifier.for_error(
        shipped, x_held, y_held, error=options.error, delta=DELTA
    )
    found = careful.predict(x_new)
    error = np.mean((found.classes != y_new)[~found.abstain])
    print(f"{str(careful.guarantee).splitlines()[0]}")
    print(f"On the new digits: {1 - found.abstain.mean():.2%} accepted, {error:.3%} of those wrong")

    monitor = kpb.DriftMonitor.calibrate(model, x_held, rejection_rate=options.rejection_rate)
    clean, later = np.split(x_new, [len(x_new) * 5 // 6])
    print(f"Alarm in {len(clean):,} clean digits: {monitor.update(clean)}")
    rotated = ndimage.rotate(later, 45, axes=(1, 2), reshape=False, order=1)
    monitor.update(rotated)
    delay = "none" if monitor.alarm_at is None else monitor.alarm_at - len(clean)
    print(f"Rotated digits until the alarm: {delay}")
    seen = monitor.classifier.predict(rotated)
    print(f"Error on rotated digits: {np.mean(seen.classes != y_new[len(clean) :]):.1%}")

    figures = {
        "training": diagnostics.plot_training(options.mnist_run / "logs"),
        "digits_risk_coverage": diagnostics.plot_risk_coverage({"exported draw": found}, y_new),
        "digits_rotated": diagnostics.plot_risk_distributions(
            monitor.classifier.predict(clean), {"rotated by 45 degrees": seen}
        ),
    }
    save(figures, options.out)
    captions = ["Training on the bound.", "Abstention on new digits.", "Risk under drift."]
    kpb.write_report(
        certificates["draw"],
        options.out / "report.html",
        title="LeNet-5 on MNIST",
        figures=dict(zip(captions, figures.values(), strict=True)),
        verification=kpb.verify(certificates["draw"], model, x, y),
    )


def cifar(options: runs.Options) -> None:
    model = keras.saving.load_model(options.cifar_run / "model.keras")
    (x, y), (unknown, _) = (cifar_test(name, options) for name in ("cifar10", "cifar100"))
    attack, half = kpb.PGD(epsilon=8, steps=10, clip=(0, 255)), len(x) // 2
    attacked = diagnostics.adversarial_examples(model, x[:half], y[:half], attack=attack, draws=4)
    classifiers = {
        "vote": kpb.SelectiveClassifier(model, score="vote"),
        "confidence": kpb.SelectiveClassifier(model),
        "max-softmax of the prior": kpb.SelectiveClassifier(model.network),
    }
    clean, figures = {}, {}
    for name, classifier in classifiers.items():
        clean[name] = classifier.predict(x)
        others = {"CIFAR-100": classifier.predict(unknown), "PGD": classifier.predict(attacked)}
        aurocs = (
            f"{k} {diagnostics.detection_auroc(clean[name], v):.3f}" for k, v in others.items()
        )
        print(
            f"{name}: AUROC {', '.join(aurocs)}; error {np.mean(clean[name].classes != y):.1%}, "
            f"under attack {np.mean(others['PGD'].classes != y[:half]):.1%}; "
            f"calibration error {diagnostics.calibration_error(clean[name], y):.3f}"
        )
        if name == "confidence":
            figures["cifar_detection"] = diagnostics.plot_risk_distributions(clean[name], others)
    figures["cifar_reliability"] = diagnostics.plot_reliability(clean, y)
    save(figures, options.out)


def cifar_test(name: str, options: runs.Options) -> tuple[np.ndarray, np.ndarray]:
    if options.data:
        x, y = load_arrays(options.data, f"{name}_test")
    else:
        rows = runs.load_tfds(f"{name}:3.*.*", "test", options.tfds_dir)
        x, y = as_arrays(rows.map(lambda row: (row["image"], row["label"])).batch(256), 0, 0)
    return x[:1000].astype("float32"), y[:1000]


def save(figures: dict[str, Figure], folder: Path) -> None:
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png", dpi=90)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--mnist-run", type=Path, help="the --out of mnist.py, with a learnt prior")
    add("--cifar-run", type=Path, help="the --out of from_scratch.py, on CIFAR-10")
    add("--data", type=Path, help="a folder with mnist.npz and cifar*_test.npz; default: TFDS")
    add("--tfds-dir")
    add("--error", type=float, default=0.005, help="the target among accepted digits")
    add("--rejection-rate", type=float, default=0.1, help="the monitor's normal rate")
    add("--seed", type=int, default=0, help="that of mnist.py")
    add("--out", type=Path, default=Path("runs/deployment"))
    options = parser.parse_args(argv)
    if not (options.mnist_run or options.cifar_run):
        parser.error("pass --mnist-run, --cifar-run or both")
    options.out.mkdir(parents=True, exist_ok=True)
    if options.mnist_run:
        digits(options)
    if options.cifar_run:
        cifar(options)


if __name__ == "__main__":
    runs.script(main)
