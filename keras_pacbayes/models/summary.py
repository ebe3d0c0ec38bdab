"""The table of each layer's state, size and KL."""

import math
from collections.abc import Sequence

import keras
from rich.table import Table
from rich.text import Text

from keras_pacbayes._support.text import printable
from keras_pacbayes.models.digests import network_weights
from keras_pacbayes.weights.distribution import WeightDistribution


def summary_table(
    network: keras.Model,
    distributions: Sequence[WeightDistribution],
    live: Sequence[keras.Variable],
) -> Table:
    """`live` are the BatchNormalization statistics that training updates."""
    table = Table(box=None, header_style="bold")
    table.add_column("Layer", overflow="fold")
    table.add_column("State")
    for heading in ("Stochastic", "Frozen", "Prior scale", "KL (nats)"):
        table.add_column(heading, justify="right", no_wrap=True)
    stochastic = {id(centre) for each in distributions for centre in each.centres()}
    by_path = {each.layer_path: each for each in distributions}
    updated = set(map(id, live))
    total_frozen, total_kl = 0, 0.0
    for part, weights in network_weights(network):
        frozen = sum(math.prod(w.shape) for w in weights if id(w) not in stochastic)
        total_frozen += frozen
        name = Text(printable(part.path))
        note = ", live statistics" if any(id(w) in updated for w in weights) else ""
        if each := by_path.get(part.path):
            kl = each.kl_estimate()
            total_kl += kl
            figures = (f"{each.size:,}", f"{frozen:,}", f"{each.prior_scale:.3g}", f"{kl:,.2f}")
            table.add_row(name, each.family_name + note, *figures)
        elif frozen:
            table.add_row(name, "frozen" + note, "0", f"{frozen:,}", "", "")
    size = sum(each.size for each in distributions)
    table.add_row("Total", "", f"{size:,}", f"{total_frozen:,}", "", f"{total_kl:,.2f}")
    return table
