"""Stage 1: build each variant, and check the conversion."""
