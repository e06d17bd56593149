"""What a plan is judged by: drift, KL divergence, accuracy and the user's metric."""
