"""SSIM and multi-scale SSIM, for images and volumes."""

from setpoint.losses._ssim.losses import MSSSIMLoss, SSIMLoss, ms_ssim_loss, ssim_loss

__all__ = ["MSSSIMLoss", "SSIMLoss", "ms_ssim_loss", "ssim_loss"]
