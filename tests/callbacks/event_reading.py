"""Reads TensorBoard's event files back."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray


def _load(folder):
    return EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()


def read_events(folder, plugin="scalars"):
    """One run's values of one kind, by tag and step."""
    events = _load(folder)
    return {
        tag: {event.step: make_ndarray(event.tensor_proto)[()] for event in events.Tensors(tag)}
        for tag in events.Tags()["tensors"]
        if events.SummaryMetadata(tag).plugin_data.plugin_name == plugin
    }


def read_descriptions(folder):
    events = _load(folder)
    return {
        tag: events.SummaryMetadata(tag).summary_description for tag in events.Tags()["tensors"]
    }
