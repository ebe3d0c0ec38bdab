"""The label that the readers give to a language model's padding, and that the losses skip."""

# No user's label is this by mistake, and float32 holds it exactly. Certificates record it.
PADDING_LABEL = -(2**24)


def label_in_words(label: int) -> str:
    return "padding" if label == PADDING_LABEL else f"the label {label}"
