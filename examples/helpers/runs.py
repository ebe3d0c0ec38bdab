"""What the longer examples share: presets as flags, resuming, and the closing lines."""

from __future__ import annotations

import argparse
import dataclasses
import hashlib
import json
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

import keras_pacbayes as kpb
from keras_pacbayes.callbacks import BoundMonitor

if TYPE_CHECKING:
    import tensorflow as tf

Options = argparse.Namespace
Preset = Mapping[str, Any]

_STARTED = time.monotonic()


def parser(description: str | None, name: str, settings: Preset) -> argparse.ArgumentParser:
    """Each of a preset's `settings` becomes a flag that overrides it."""
    new = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = new.add_argument
    add("--preset", choices=["cpu", "paper"], default="cpu")
    add("--data", type=Path, help="local data; by default they come from tensorflow-datasets")
    add("--tfds-dir", help="where tensorflow-datasets keeps its files")
    add("--out", type=Path, default=Path("runs", name), help="run again to resume from here")
    add("--delta", type=float, default=0.05)
    add("--seed", type=int, default=0)
    for setting, value in settings.items():
        add(f"--{setting.replace('_', '-')}", type=type(value), help=f"on a CPU: {value}")
    return new


def start(options: Options, preset: Preset) -> Options:
    """Fills in the preset, and refuses to resume a run that had other settings or data.

    A restored prior may have trained on rows that a different split would certify.
    """
    for setting, value in preset.items():
        if getattr(options, setting) is None:
            setattr(options, setting, value)
    if not 0 < options.delta < 1:
        raise ValueError(f"--delta must lie between 0 and 1. Received: {options.delta}")
    settings = {name: str(value) for name, value in vars(options).items() if name != "out"}
    settings["data files"] = _signature(options.data) if options.data else ""
    path = options.out / "settings.json"
    if any(options.out.glob("checkpoints/*")):
        stored = json.loads(path.read_text()) if path.exists() else {}
        if changed := [name for name in settings if stored.get(name) != settings[name]]:
            raise ValueError(
                f"{options.out} holds a run with other {', '.join(changed)}. Choose another --out."
            )
    else:
        options.out.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings, indent=2))
    keras.utils.set_random_seed(options.seed)
    return options


def fit(model: keras.Model, stage: str, out: Path, *data: Any, **arguments: Any) -> None:
    """`model.fit` with logs, going on from the last finished epoch of this stage."""
    if len(data) > 1:
        pin_rows(out, stage, data[:2])
    on_bound = isinstance(model.loss, kpb.PacBayesLoss)
    logs = out / "logs"
    callbacks = [
        keras.callbacks.BackupAndRestore(
            out / "checkpoints" / stage, double_checkpoint=True, delete_checkpoint=False
        ),
        BoundMonitor(logs) if on_bound else keras.callbacks.TensorBoard(logs / stage, 0, False),
    ]
    print(f"Training the {stage}.")
    model.fit(*data, callbacks=callbacks, shuffle=len(data) > 1, verbose=2, **arguments)


def pin_rows(out: Path, stage: str, rows: tuple[Any, ...] | tf.data.Dataset) -> None:
    """Refuses to resume a stage on other rows, as after an edit to the split."""
    batches = [rows] if isinstance(rows, tuple) else rows.as_numpy_iterator()
    found = digest(np.array([digest(array) for batch in batches for array in batch]))
    path = out / "checkpoints" / f"{stage}_rows.txt"
    if (out / "checkpoints" / stage).exists() and path.exists() and path.read_text() != found:
        raise ValueError(f"The {stage} in {out} was trained on other rows. Choose another --out.")
    if not (out / "checkpoints" / stage).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(found)


def digest(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()


def about_pool(certificate: kpb.Certificate, pool: str) -> kpb.Certificate:
    """Narrows a certificate on rows drawn from a pool, whose sources are not independent."""
    provisos = [*certificate.provisos, f"the new data are taken from {pool}"]
    return dataclasses.replace(certificate, provisos=provisos)


def in_rounds(batches: tf.data.Dataset, epochs: float, most_steps: int) -> dict[str, Any]:
    """Arguments for `fit` that cut long epochs into rounds, each of which ends in a checkpoint."""
    steps = math.ceil(epochs * len(batches))
    rounds = math.ceil(steps / most_steps)
    return {"x": batches.repeat(), "epochs": rounds, "steps_per_epoch": math.ceil(steps / rounds)}


def cosine(rate: float, steps: float) -> keras.optimizers.schedules.LearningRateSchedule:
    """Rises to `rate` over the first tenth of the steps, and falls to 0 over the rest."""
    return keras.optimizers.schedules.CosineDecay(
        rate / 10, max(0.9 * steps, 1), warmup_target=rate, warmup_steps=max(0.1 * steps, 1)
    )


def gibbs_error(model: keras.Model, x: Any, y: Any = None, draws: int = 8) -> float:
    """The error that a certificate bounds, measured on held-out rows."""
    y = np.concatenate([labels for _, labels in x.as_numpy_iterator()]) if y is None else y
    return float(np.mean(kpb.sample_predictions(model, x, draws, seed=0).argmax(-1) != y))


def plain_error(network: keras.Model, rows: tf.data.Dataset) -> float:
    y = np.concatenate([labels for _, labels in rows.as_numpy_iterator()])
    return float(np.mean(network.predict(rows, verbose=0).argmax(-1) != y))


def publish(certificate: kpb.Certificate, path: Path) -> None:
    """Prints first, so that a failed write does not lose the bound."""
    print(certificate, end="\n\n", flush=True)
    certificate.save(path)


def finish(certificate: kpb.Certificate, out: Path, measured: Mapping[str, float]) -> None:
    for name, value in {"Certificate": certificate.bound, **measured}.items():
        print(f"{name}: {value:,.5f}")
    print(f"Minutes: {(time.monotonic() - _STARTED) / 60:.1f}")
    print(f"See also: tensorboard --logdir {out / 'logs'}")


def load_tfds(name: str, split: str, folder: str | None) -> tf.data.Dataset:
    try:
        import tensorflow_datasets as tfds
    except ImportError:
        raise ValueError(
            'Without --data, this needs tensorflow-datasets: pip install ".[datasets]".'
        ) from None
    try:
        return tfds.load(name, split=split, data_dir=folder, shuffle_files=False)
    except Exception as error:  # Its downloaders each have a type, and a manual one asserts.
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise ValueError(
            f"tensorflow-datasets cannot provide {name.partition(':')[0]}: {cause} Connect to the "
            "internet, name a prepared or manual download with --tfds-dir, or pass --data."
        ) from error


def script(main: Callable[[], object]) -> None:
    """Runs an example, with bad input told in a line."""
    try:
        main()
    except (ValueError, OSError) as error:
        raise SystemExit(f"error: {' '.join(str(error).split())}") from None


def _signature(data: Path) -> str:
    if not data.exists():
        raise ValueError(f"--data: there is no {data}.")
    files = sorted(data.rglob("*")) if data.is_dir() else [data]
    listing = [(f.name, f.stat().st_size, f.stat().st_mtime) for f in files if f.is_file()]
    return hashlib.sha256(repr(listing).encode()).hexdigest()
