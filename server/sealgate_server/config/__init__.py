"""The typed settings of the server and the broker."""
