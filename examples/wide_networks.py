"""Theorem 3.2's assumptions: a wider network stays closer to its linearisation in training."""

import argparse

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits

import keras_pacbayes as kpb


def network(width: int) -> keras.Model:
    """In the NTK parameterisation: unit weights, and inputs divided by their root size."""
    stack = [keras.Input((64,))]
    for fan_in, units, activation in [(64, width, "tanh"), (width, 1, None)]:
        dense = layers.Dense(
            units, activation, kernel_initializer=keras.initializers.RandomNormal(0, 1)
        )
        stack += [layers.Rescaling(fan_in**-0.5), dense]
    return keras.Sequential(stack)


def measure(width: int, seed: int) -> list[float]:
    keras.utils.set_random_seed(seed)
    images, digits = load_digits(return_X_y=True)
    x, y = images[:40] / 8 - 1, np.where(digits[:40] % 2, 1.0, -1.0)
    model = network(width)
    initial = model.get_weights()
    model.compile(keras.optimizers.SGD(0.3), "mse", steps_per_execution=100)
    model.fit(np.tile(x, (300, 1)), np.tile(y, 300), batch_size=40, shuffle=False, verbose=0)
    return list(vars(kpb.theory.ntk_diagnostics(model, initial, x)).values())


def main(argv: list[str] | None = None) -> list[np.ndarray]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[16, 64, 256, 1024, 4096])
    parser.add_argument("--seeds", type=int, default=3)
    options, rows = parser.parse_args(argv), []
    print("| Width | Smallest eigenvalue | Largest | Kernel drift | Linearisation gap |")
    for width in options.widths:
        rows.append(np.mean([measure(width, seed) for seed in range(options.seeds)], axis=0))
        print(f"| {width} | {' | '.join(f'{value:.3g}' for value in rows[-1])} |")
    return rows


if __name__ == "__main__":
    main()
