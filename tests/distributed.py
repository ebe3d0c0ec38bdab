"""One process of a distributed test: distributed.py PROCESSES [RANK]. It prints JSON.

Without a rank it starts all the processes. Run it so in a network namespace of its own, because
TensorFlow's workers listen on every interface.
"""

import contextlib
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys

PORT = 23456


def launch(processes):
    with socket.socket() as control:  # Brings the namespace's loopback interface up.
        fcntl.ioctl(control, 0x8914, struct.pack("16sH14x", b"lo", 0x41))
    socket.sethostname("localhost")
    command = [sys.executable, __file__, str(processes)]
    started = [subprocess.Popen([*command, str(rank)]) for rank in range(processes)]
    try:
        sys.exit(max(abs(each.wait(240)) for each in started))
    finally:
        for each in started:
            each.kill()


def tensorflow_scope(processes, rank):
    import tensorflow as tf

    if processes == 1:
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope
    cluster = {"worker": [f"127.0.0.1:{PORT + number}" for number in range(processes)]}
    task = {"type": "worker", "index": rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy().scope


def jax_scope(processes, rank):
    import jax

    jax.config.update("jax_num_cpu_devices", 2 // processes)
    if processes > 1:
        address = f"127.0.0.1:{PORT}"
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
        jax.distributed.initialize(address, processes, rank, **options)
    import keras

    return keras.distribution.DataParallel().scope


def work(processes, rank):
    on_jax = os.environ.get("KERAS_BACKEND") == "jax"
    scope = (jax_scope if on_jax else tensorflow_scope)(processes, rank)
    import keras
    import numpy as np
    import tensorflow as tf
    from support import certify, mlp, move_posterior
    from support_numpy import blobs

    import keras_pacbayes as kpb
    from keras_pacbayes.backend import base
    from keras_pacbayes.losses.model_loss import ModelLoss

    x, y = blobs(640)
    measured, measure = [], ModelLoss.measure

    def noting(self, y, *args, **options):
        if (device := base._device()) is not None:
            measured.append((str(device), len(y)))
        return measure(self, y, *args, **options)

    ModelLoss.measure = noting

    def new_model(scale):
        keras.utils.set_random_seed(0)
        network = mlp(keras.layers.Dense(5, "tanh"), keras.layers.LayerNormalization(name="norm"))
        network.set_weights(
            [np.sin(np.arange(w.size)).reshape(w.shape) for w in network.get_weights()]
        )
        options = {"prior_source": "pretrained", "layers": ["norm", "head"], "prior_scale": scale}
        return move_posterior(kpb.make_stochastic(network, **options), size=1.0)

    def step():
        model = new_model(1e-4)
        model.compile(keras.optimizers.SGD(1e-2), kpb.PacBayesLoss(model, 64))
        before = model.distributions[1].trainable_variables[0].numpy()
        model.fit(tf.data.Dataset.from_tensor_slices((x[:64], y[:64])).batch(64), verbose=0)
        return (model.distributions[1].trainable_variables[0].numpy() - before).ravel().tolist()

    def results(context):
        with context():
            model = new_model(0.3)
            found = [certify(model, x, y, batch_size=8, predictor=p) for p in ("gibbs", "draw")]
            # Keras's own `fit` fails across TensorFlow workers.
            moved = step() if on_jax or processes == 1 else None
        return {"bounds": [each.bound for each in found], "step": moved}

    def refusal(rows, **options):
        with scope():
            try:
                certify(new_model(0.3), x[rows], y[rows], batch_size=8, **options)
            except (ValueError, RuntimeError) as error:
                return str(error)
        return None

    def fails_on_one(y, scores):
        has_failed = rank == 1 and base._device() is not None
        return np.full(len(y), 2.0 if has_failed else 0.5)

    report = {"alone": results(contextlib.nullcontext), "together": results(scope)}
    report["rows"] = sum(size for _, size in measured)
    report["devices"] = len({device for device, _ in measured})
    if processes > 1:
        report["sharded"] = refusal(slice(rank, None, 2))
        report["failure"] = refusal(slice(None), loss=fails_on_one)
    sys.stdout.write(f"\nreport {json.dumps(report)}\n")


if __name__ == "__main__":
    (work if sys.argv[2:] else launch)(*map(int, sys.argv[1:]))
