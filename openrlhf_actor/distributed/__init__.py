"""Process groups, failures across ranks, and sharded weights."""
