"""The verifying local proxy."""
