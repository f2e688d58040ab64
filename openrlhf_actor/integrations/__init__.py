"""Makes other trainers use this package's Actor. Importing this changes nothing; docs/migration.md has the calls."""

from .patch import patch_openrlhf

__all__ = ["patch_openrlhf"]
