"""Calling the loss in isolation, tracing what it does, and finding the line to blame."""
