"""The key release service, run by the model's owner."""
