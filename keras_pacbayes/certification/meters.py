"""Setting up the meter for a certificate."""

from dataclasses import replace
from pathlib import Path

import keras
import numpy as np

from keras_pacbayes._backend import backend
from keras_pacbayes._version import __version__
from keras_pacbayes.auditing.auditor import Audit
from keras_pacbayes.auditing.preprocessor_checks import reject_attack
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.forward.attack import Threat
from keras_pacbayes.losses.binding.loss_record import loss_config
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.measuring.scheduling import Scheduler
from keras_pacbayes.models.digests import digest
from keras_pacbayes.network.signature import sampled
from keras_pacbayes.predictors.gibbs import Gibbs
from keras_pacbayes.proofs.options import Options


def local_meter(audit: Audit, loss: ModelLoss, options: Options, model_digest: str) -> Meter:
    """Its noise follows from the model and the rows, and not from any that shaped the model."""
    inputs = np.sort(audit.rows.census.inputs).view(np.int64)
    noise = np.random.default_rng(int(digest([model_digest, inputs, repr(options.seed)]), 16))
    if options.attack:
        reject_attack(audit.rows.source)
    threat = Threat(options.attack, loss) if options.attack else None
    sizes = (options.passes, options.batch_size)
    return Meter(audit.model, audit.rows, loss, audit.usage, Scheduler(noise), threat, *sizes)


def shared_meter(audit: Audit, loss: ModelLoss, options: Options) -> Meter:
    """One whose work is shared out between devices, processes and interrupted runs."""
    meter = local_meter(audit, loss, options, audit.digest)
    scheduler = replace(
        meter.scheduler,
        verbose=bool(options.verbose),
        team=backend.team_of(audit.model),
        subject=_subject(audit, loss, options),
    )
    if options.checkpoint is not None:
        if not loss_config(loss):
            raise CertificationError(
                "`checkpoint` needs a bounded loss from `kpb.losses`: a change to any other "
                "between two runs could go unnoticed. Leave `checkpoint` out."
            )
        scheduler = replace(scheduler, checkpoint=Path(options.checkpoint), trial=_trial(audit))
    return replace(meter, scheduler=scheduler)


def _subject(audit: Audit, loss: ModelLoss, options: Options) -> str:
    cumulant, previous = options.cumulant, options.previous
    constants = cumulant and {k: v for k, v in vars(cumulant).items() if not callable(v)}
    software = (__version__, keras.backend.backend())
    score = (loss.name, loss_config(loss), str(options.attack), constants)
    proof = (options.method, options.predictor, previous and previous.predictor)
    return repr((software, audit.digest, score, proof, options.delta, options.attempts))


def _trial(audit: Audit) -> tuple[float, ...]:
    gibbs, noise = Gibbs(audit.model), np.random.default_rng(0)
    outputs = gibbs.evaluator()(audit.rows.probe, noise, gibbs.draw(noise)).values
    return tuple(value for leaf in keras.tree.flatten(outputs) for value in sampled(leaf, 512))
