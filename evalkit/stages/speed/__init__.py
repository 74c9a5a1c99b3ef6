"""Stage 3: time each variant, from one request to peak load."""
