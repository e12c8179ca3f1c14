"""Four recipes, each beside its field's usual method."""
