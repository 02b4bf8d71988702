"""What the integrations share for reading model providers' requests and replies."""
