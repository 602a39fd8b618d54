"""Certificates, the server and site processes, and site policy."""
