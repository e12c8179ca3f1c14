"""The parts of `ObjectiveTrainer`."""
