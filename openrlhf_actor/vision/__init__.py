"""A vision-language model's inputs, for scoring and for sampling."""
