"""The public `Rule`, and each built-in rule."""
