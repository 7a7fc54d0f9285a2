"""What training a U-Net needs: augmentation, with painted disease, and the loss."""
