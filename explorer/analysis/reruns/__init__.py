"""Running a plan beside the reference, computing only what is not cached."""
