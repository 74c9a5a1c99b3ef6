"""Several services under one bill: `simulation` replays a chain, `planning` searches, and `budget` decides."""
