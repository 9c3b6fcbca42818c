"""`make test-real-model`: a small real model, served by llama.cpp. It is slow, so `make test` leaves it out."""
