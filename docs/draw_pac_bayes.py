"""Draws images/pac_bayes.png, a sketch with made-up numbers."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import norm

figure = Figure(figsize=(8.5, 3), layout="constrained")
left, right = figure.subplots(1, 2, width_ratios=[3, 2])
weights = np.linspace(-3, 6, 500)
for name, mean, scale, colour in [
    ("Prior", 0, 1, "#9db4cc"),
    ("Posterior A", 1, 0.75, "#1f4e79"),
    ("Posterior B", 4.3, 0.3, "#c2410c"),
]:
    left.fill_between(weights, norm.pdf(weights, mean, scale), color=colour, alpha=0.6, label=name)
left.set(xlabel="A weight", xticks=[], yticks=[], ylim=(0, None))
left.legend(frameon=False, loc="upper left")
left.spines[["top", "right", "left"]].set_visible(False)

names, errors, prices = ["A moved little", "B moved far"], [8, 1], [6, 30]
right.bar(names, errors, color="#55616e", label="Training error")
right.bar(names, prices, bottom=errors, color="#d5dce4", label="Price of the KL")
right.set(ylabel="Bound on the error", yticks=[], ylim=(0, 36))
right.legend(frameon=False, loc="upper left")
right.spines[["top", "right"]].set_visible(False)
figure.savefig(Path(__file__).parent / "images" / "pac_bayes.png", dpi=110)
