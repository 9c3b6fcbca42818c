"""Issue invoices and track who still owes what."""
