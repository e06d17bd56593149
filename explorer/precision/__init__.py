"""Number formats and precision plans, as frozen data."""
