"""The plan, and the mechanisms that make its ε true."""
