"""Sealgate's server, broker and command line. Every module here is internal."""
