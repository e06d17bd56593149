"""What each layer would cost in each format, from backward passes."""
