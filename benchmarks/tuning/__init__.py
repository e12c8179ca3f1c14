"""`Tune` against a sweep and the other rules, on tasks whose weights matter for held-out loss."""
