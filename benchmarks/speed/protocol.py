"""What every contender shares: the networks, and how it answers the benchmark.

A contender is a process of its own. For each line that it reads, it does a round of its work and
writes one line of JSON.
"""

import json
import resource
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

BATCH_SIZE = 128
CLASSES = 10
MARK = "result "

Round = Callable[[], dict[str, Any]]


class Network(NamedTuple):
    """Each convolution is (filters, size, padded), with ReLU and pooling after it."""

    image: tuple[int, int, int]
    convolutions: tuple[tuple[int, int, bool], ...]
    hidden: tuple[int, ...]
    steps_per_round: int

    def random_rows(self, count: int = 0) -> tuple[np.ndarray, np.ndarray]:
        generator, count = np.random.default_rng(0), count or BATCH_SIZE * self.steps_per_round
        images = generator.random((count, *self.image), np.float32)
        return images, generator.integers(CLASSES, size=count)


NETWORKS = {
    "lenet5": Network((28, 28, 1), ((6, 5, True), (16, 5, False)), (120, 84), 10),
    "cifar": Network((32, 32, 3), ((32, 3, True), (64, 3, True), (128, 3, True)), (256,), 4),
    "fcn": Network((28, 28, 1), (), (600, 600, 600), 10),
    "tiny": Network((4, 4, 1), ((2, 3, True),), (), 2),
}


def keras_network(keras: Any, spec: Network, dense: Any = None, convolution: Any = None) -> Any:
    """For Keras 3 or tf-keras."""
    layers = keras.layers
    dense, convolution = dense or layers.Dense, convolution or layers.Conv2D
    stack = [keras.Input(spec.image)]
    for filters, size, padded in spec.convolutions:
        padding = "same" if padded else "valid"
        stack += [convolution(filters, size, padding=padding, activation="relu")]
        stack += [layers.MaxPooling2D()]
    stack += [layers.Flatten(), *(dense(width, activation="relu") for width in spec.hidden)]
    return keras.Sequential([*stack, dense(CLASSES)])


def timed_fit(keras: Any, fit: Callable[..., Any], clock: Callable[[], float]) -> Round:
    """Times each step inside `fit`, which takes `callbacks` and `verbose`."""

    class Timer(keras.callbacks.Callback):
        def on_train_begin(self, logs: Any = None) -> None:
            self.seconds: list[float] = []

        def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
            self.started = clock()

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            float(logs["loss"])  # Waits for the device.
            self.seconds.append(clock() - self.started)

    def one_round() -> dict[str, Any]:
        fit(callbacks=[timer := Timer()], verbose=0)
        return {"seconds": timer.seconds}

    return one_round


def serve(make: Callable[[str], Round], work: str, warm_up: Callable[[], object]) -> None:
    """`warm_up` loads the framework, so that its own memory can be left out."""
    warm_up()
    before = _peak_megabytes()
    one_round = make(work)
    print(MARK + "{}", flush=True)
    for _ in sys.stdin:
        result = one_round()
        print(MARK + json.dumps({**result, "megabytes": _peak_megabytes() - before}), flush=True)


def _peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
