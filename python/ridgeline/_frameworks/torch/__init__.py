"""What PyTorch needs beyond the extension's direct path: operators, shape rules and gradients."""
