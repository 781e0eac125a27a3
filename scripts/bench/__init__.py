"""`make bench`: each performance target as a ratio of two things measured in turn."""
