"""What a run shows of itself: its history, statuses, table, plot and metrics."""
