"""Time and peak memory of `certify` on a streamed dataset, at two sizes ten times apart."""

import resource
import subprocess
import sys
import time

_FEATURES = 784
_BATCH_SIZE = 500


def measure(rows: int) -> None:
    import keras
    import numpy as np

    import keras_pacbayes as kpb

    class Generated(keras.utils.PyDataset):
        def __len__(self) -> int:
            return rows // _BATCH_SIZE

        def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
            x = np.random.default_rng(index).random((_BATCH_SIZE, _FEATURES), np.float32)
            return x, x[:, 0] > 0.5

    keras.utils.set_random_seed(0)
    layers = [keras.Input((_FEATURES,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(2)]
    model = kpb.make_stochastic(keras.Sequential(layers), prior_source="untrained")
    started = time.monotonic()
    kpb.certify(model, Generated(), passes=1, verbose=False)
    seconds, peak = time.monotonic() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"| {rows:,} | {rows * _FEATURES * 4 / 1e6:,.0f} | {seconds:.1f} | {peak / 1e3:,.0f} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(int(sys.argv[1]))
    else:
        print("| Rows | Data (MB) | Seconds | Peak memory (MB) |", flush=True)
        for size in (100_000, 1_000_000):  # Peak memory never falls, so each has a process.
            subprocess.run([sys.executable, __file__, str(size)], check=True)
