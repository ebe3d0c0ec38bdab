"""`Certificate` and its file format."""

from dataclasses import dataclass
from typing import Any

from keras_pacbayes import _files as files
from keras_pacbayes._files import NotNegative
from keras_pacbayes.certificates import migrations, statement
from keras_pacbayes.certificates.evidence import Evidence, content_of

FORMAT_VERSION = 3


@dataclass(frozen=True, kw_only=True, repr=False)
class Certificate(Evidence):
    """With probability 1 - `delta`, the predictor's mean loss on new data is at most `bound`.

    Printing it gives that statement, its terms and its assumptions.

    Attributes:
        bound: the proved upper bound.
        empirical_risk: the mean loss measured on the rows.
        kl: KL(posterior || prior) in nats, or None where the method has none.
        n: the number of independent examples or groups.
        delta: the whole probability that the statement is false.
        method: the theorem used.
        loss: the loss's name.
        predictor: which way of predicting is covered.
        assumptions: what must be true and could not be checked.
        terms: the other numbers that `bound` follows from. Risks among them are divided by
            `terms["loss_scale"]`, where that is given.
        delta_spent: the parts of `delta`, by what they pay for.
        quantity: the loss in words.
        loss_definition: what the loss counts.
        loss_config: a built-in loss's settings, for each output that it scores.
        class_names: those of the model's classes, in order, if they have names.
        attack: the attack that the loss was measured under, if any.
        population: the data that the bound speaks of.
        leaves_out: why that is not all new data, as names that programs can compare.
        provisos: the conditions that the statement itself names.
        cautions: signs that it may say less than it seems to.
        unit: what `n` counts.
        duplicates: what identical inputs were declared to be, or "unknown".
        seen_inputs: for `verify`, which of the distinct inputs training saw too, as packed bits.
        rows: the number of rows given.
        prior: where the prior was declared to come from.
        checks: what the audit checked.
        seed: the seed given, if any.
        digests: those of the stochastic "model", of the fixed "network" that is covered, of a
            Task's "preprocessor" and of the "data", however they are stored, and the SHA-256 of a
            .tflite "file".
        input_dtypes: those of a subclassed model's inputs, which `export` cannot read from it.
        signature: a few outputs on made-up inputs, which identify the layers.
        versions: the software that issued it.
        requirements: those made when it was issued, and whether each is met.
        date: the day of issue, in UTC.
        files: the "name" and "sha256" of each file that the command read.
        checksum: that of the file that it was loaded from, by which `verify` notices an edit.
    """

    bound: NotNegative
    empirical_risk: NotNegative
    loss: str
    quantity: str
    attack: str

    def __str__(self) -> str:
        return statement.full_text(self)

    def __repr__(self) -> str:
        shown = ("bound", "empirical_risk", "kl", "n", "delta", "method", "loss", "predictor")
        return f"Certificate({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    def breakdown(self) -> dict[str, float]:
        """The bound's parts: "measured", "monte_carlo", "rows", "kl" and "predictor".

        They add up to the bound. How the gap is divided between "rows" and "kl" is approximate.
        """
        return statement.parts(self)

    def save(self, path: files.FilePath) -> None:
        """Writes JSON, atomically.

        Args:
            path: the file.
        """
        files.write_json(path, "certificate", FORMAT_VERSION, content_of(self, "bound"))

    @classmethod
    def load(cls, path: files.FilePath) -> "Certificate":
        """Reads a file written by `save`. This checks its form, not its truth.

        Args:
            path: the file.
        """
        content, version = files.read_json(path, "certificate", FORMAT_VERSION)
        certificate = files.checked_record(cls, migrations.certificate(content, version), path)
        if certificate.n > certificate.rows:
            raise files.invalid_entry(path, "n")
        if version >= 3 and not certificate.checksum:
            raise files.invalid_entry(path, "checksum")
        return certificate


def require_certificate(certificate: Any, argument: str = "certificate") -> Certificate:
    if not isinstance(certificate, Certificate):
        raise ValueError(
            f"`{argument}` must be the result of `certify` or of `Certificate.load`. "
            f"Received: an object of type {type(certificate).__name__}"
        )
    return certificate
