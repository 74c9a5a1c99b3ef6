"""Models as files: where they are, what kind they are, and their dimensions."""
