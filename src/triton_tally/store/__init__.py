"""Engine directories: their format, where they live and how they are written."""
