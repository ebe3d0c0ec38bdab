"""Where `BoundMonitor` writes its main values for TensorBoard, and `plot_training` finds them."""

RUN = "bound"
HEADLINES = {
    "certificate_estimate": "estimate/certificate",
    "equation3_estimate": "estimate/equation3",
    "algorithm1_estimate": "estimate/algorithm1",
    "error": "risk/error",
    "val_error": "risk/validation_error",
    "kl": "kl/total",
    "lambda": "parameters/lambda",
    "xi": "parameters/xi",
}
