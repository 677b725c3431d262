"""Verifying transports for OpenAI clients."""
