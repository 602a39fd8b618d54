"""Two parties who hold different columns, under secure computation."""
