"""What every loss in `losses` and `depth` shares: masks, reductions, fusing and modules."""
