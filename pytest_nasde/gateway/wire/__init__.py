"""How each model API words its requests and replies."""
