"""From a padded batch to per-token results."""
