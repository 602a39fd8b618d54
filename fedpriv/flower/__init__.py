"""The ClientApp and the ServerApp."""
