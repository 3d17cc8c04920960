"""Success, AP, SSIM and intervals."""
