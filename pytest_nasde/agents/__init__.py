"""The agents. Each adapter holds only what differs between them."""
