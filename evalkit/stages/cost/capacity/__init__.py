"""What one replica can carry: models of its speed, the traffic, and the simulation that joins them."""
