"""Server strategies and the round loop."""
