"""Every sentence of the cost stage. The other modules compute findings, and only these put them into words."""
