"""Sealgate's trust library.

`sealgate.errors` is public and stable. The other modules are internal: use the `sealgate` command.
"""

__version__ = "0.1.0"
