"""The data that two recipes share."""

import torch
from sklearn.datasets import load_digits

TRAINING = 1400  # the rest is held out


def digits():
    """scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, 1998), and their labels."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    return images.float() / 16, labels
