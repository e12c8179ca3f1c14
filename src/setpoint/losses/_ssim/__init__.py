"""SSIM and multi-scale SSIM, for images and volumes."""
