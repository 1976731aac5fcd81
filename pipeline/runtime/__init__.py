"""What training, evaluation, analysis and serving share: devices, ranks, held-out loss and the plot style."""
