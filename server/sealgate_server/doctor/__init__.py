"""What would keep a machine from serving, found without asking for a key."""

from sealgate_server.doctor.examination import examine

__all__ = ["examine"]
