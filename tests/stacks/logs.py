"""Reads back what the loggers wrote."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def tensorboard_scalars(folder):
    """{tag: {step: value}}"""
    events = EventAccumulator(str(folder)).Reload()
    return {tag: {x.step: x.value for x in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
