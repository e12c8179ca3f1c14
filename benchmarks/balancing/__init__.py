"""Compare the rules for terms that have no target, and time them."""
