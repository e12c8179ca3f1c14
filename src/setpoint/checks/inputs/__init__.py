"""Which input is what, and the variations that are made from them."""
