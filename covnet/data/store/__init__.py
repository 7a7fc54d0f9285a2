"""The slices and masks of a cohort, kept in the cache."""
