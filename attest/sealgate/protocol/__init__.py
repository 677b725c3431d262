"""What server and broker say to each other, and how evidence is bound to it."""
