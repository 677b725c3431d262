"""The whole system on loopback, with simulated hardware."""
